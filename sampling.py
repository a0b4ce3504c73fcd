"""The sampling loop: schedule responses, compute their next-token logits, and sample one token for each.

Training, validation, evaluate.py and rephrase.py all call `sample`. Of a model's generation_config, only the stop
tokens are used. The KV cache behind `decoder` is in stock.py.
"""

from typing import Protocol

import torch
from torch import Tensor, nn

from engine import Engine
from rewards import extract_answer
from rollouts import Groups, Response
from stock import Model


class SamplingConfig(Protocol):
    temperature: float
    top_p: float
    max_new_tokens: int


def sample_next_token(logits: Tensor, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
    """Sample from softmax(logits / temperature), and return the tokens and their log-probs. [N, V] -> [N], [N]."""
    if temperature == 0:  # greedy decoding
        return logits.argmax(-1), torch.zeros(len(logits))
    probs = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        # Tokens below this probability total less than 1 - top_p, so they are outside the nucleus and need no sorting.
        candidate_count = int((probs >= (1 - top_p) / probs.shape[-1]).sum(-1).max())
        sorted_probs = probs.topk(max(1, candidate_count)).values
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        threshold = sorted_probs.gather(-1, (mass_before < top_p).sum(-1, keepdim=True) - 1)
        probs = probs * (probs >= threshold)
    # Inverse transform sampling: the same distribution as torch.multinomial, from one random number for each row.
    cumulative = probs.cumsum(-1)
    total = cumulative[:, -1:]
    uniform = (1 - torch.rand_like(total)) * total  # in (0, total], so no token of probability 0 is sampled
    tokens = torch.searchsorted(cumulative, uniform).clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], (probs.gather(-1, tokens) / total).log()[:, 0]


def append_token(response: Response, token: int, stop_tokens: set[int], max_new_tokens: int) -> None:
    """The stop token is appended too, so that stopping is trained like any other action."""
    response.tokens.append(token)
    response.stopped = token in stop_tokens
    response.finished = response.stopped or len(response.tokens) == max_new_tokens


@torch.no_grad()
def sample(
    model: Engine | nn.Module, prompts: list[list[int]], n: int, cfg: SamplingConfig, only: list[bool] | None = None
) -> Groups:
    """Sample `n` responses to each prompt, from an engine or a plain transformers model: [B, n].

    A prompt whose entry in `only` is false gets an empty group.
    """
    engine: Engine = model if hasattr(model, "create_decoder") else Model(model)  # type: ignore[assignment]
    groups = Groups([Response(prompt) for _ in range(n) if only is None or only[i]] for i, prompt in enumerate(prompts))
    with engine.create_decoder(groups.rows, cfg.max_new_tokens) as decoder:
        while running := decoder.schedule():
            logits = decoder.compute_next_logits()  # [N, V]
            tokens, logprobs = sample_next_token(logits, cfg.temperature, cfg.top_p)  # [N] each
            for response, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                response.logprobs.append(logprob)
                append_token(response, token, engine.stop_tokens, cfg.max_new_tokens)

    for response in groups.rows:
        response.text = engine.decode_text(response.tokens[:-1] if response.stopped else response.tokens)
        response.answer = extract_answer(response.text, getattr(cfg, "answer_pattern", ""))
    return groups
