"""Compare an engine with the model's plain forward pass, on the run's device and in its compute dtype.

No test covers every architecture and every GPU, and a fault in an engine would train on wrong samples silently.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from plumbing.models.managed import ManagedModel
from rollouts import Response

# Each prompt's length and its response's. With 4 slots, early finishes make the cache move rows and admit others.
LENGTHS = [(3, 1), (3, 5), (9, 5), (14, 5), (24, 4), (24, 4)]
MAX_NUM_SEQS, WINDOW = 4, 6
# For a response's median error, relative to the deviation of the logits. In bfloat16, rounding alone can route a
# token of the stock engine to another expert.
TOLERANCES = {"float32": 0.01, "packed": 0.1, "stock": 0.25}


def build_responses(model: ManagedModel) -> list[Response]:
    text = "If 12+34=46 and 5+6=11, what is 57+89? Add the tens, and then the ones: 130+16=146."
    tokens = model.plan.chat.tokenizer.encode(text, add_special_tokens=False) * 40
    prompt = (tokens + model.plan.chat.encode(["What is 57+89?"])[0])[-24:]
    return [Response(prompt[:length], tokens[3 * i :][:count]) for i, (length, count) in enumerate(LENGTHS)]


def decode_logits(engine: Any, targets: list[Response]) -> list[Tensor]:
    """Force each response's tokens through the decoder, and return the logits that preceded them."""
    tokens = {Response(target.prompt): target.tokens for target in targets}
    decoded = {response: list[Tensor]() for response in tokens}
    max_new_tokens = max(map(len, tokens.values()))
    with (
        override_attribute(engine, "max_num_seqs", MAX_NUM_SEQS),
        engine.create_decoder([*tokens], max_new_tokens) as decoder,
    ):
        while running := decoder.schedule():
            for response, logits in zip(running, decoder.compute_next_logits().clone(), strict=True):
                decoded[response].append(logits)
                response.tokens.append(tokens[response][len(response.tokens)])
                response.finished = response.tokens == tokens[response]
    return [torch.stack(rows) for rows in decoded.values()]


def compute_plain_logits(model: ManagedModel, responses: list[Response]) -> Iterator[Tensor]:
    engine: Any = model.engine
    with engine.use_default_attention() if model.plan.engine == "packed" else nullcontext():
        for response in responses:
            ids = torch.tensor([response.prompt + response.tokens], device=model.device)
            logits = model.lm(input_ids=ids, use_cache=False).logits
            yield logits[0, len(response.prompt) - 1 : -1, : engine.vocab_size].float()


@contextmanager
def override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


@torch.no_grad()
def compute_errors(model: ManagedModel) -> dict[str, float]:
    """For decoding and for training, the largest of the responses' median errors. A fault affects most tokens."""
    responses = build_responses(model)
    # The packed engine and the model's own mask both read the window from the config, so short prompts can test it.
    config = model.lm.get_decoder().config
    has_window = model.plan.engine == "packed" and getattr(config, "sliding_window", None)
    with override_attribute(config, "sliding_window", WINDOW) if has_window else nullcontext():
        with torch.set_grad_enabled(model.plan.budget.training):
            scored = model.engine.score_tokens(responses, lambda logits, _: logits, 1).detach()
        actual = {"decoding": decode_logits(model.engine, responses), "training": list(scored)}
        expected = list(compute_plain_logits(model, responses))
    errors = {}
    for path, logits in actual.items():
        medians = [((a[: len(e)] - e).std(-1) / e.std(-1)).median() for a, e in zip(logits, expected, strict=True)]
        errors[path] = torch.stack(medians).max().item()
    return errors


def find_parity_fault(model: ManagedModel) -> str:
    """Describe how the engine differs from the plain forward pass, or return "" if it does not."""
    try:
        errors = compute_errors(model)
    except Exception as error:  # each architecture and each kernel fails in its own way
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    tolerance = TOLERANCES["float32" if model.plan.dtype == torch.float32 else model.plan.engine]
    faults = [f"its {path} logits differ by {error:.0%}" for path, error in errors.items() if not error < tolerance]
    return " and ".join(faults)
