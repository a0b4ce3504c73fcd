"""The stock engine: any causal language model of transformers, with its padding, mask, positions and KV cache.

engine.py has the interface that `Model` and `Decoder` implement.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fsdp
from engine import Engine, ScoreFunction, apply_temperature
from rollouts import Response, pad_token_values


def left_pad(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Build a padded batch in which every sequence ends in the last column, where its next token is predicted.

    ids        0 0 7 8     the padding may be any token,
    mask       0 0 1 1     because the mask hides it from attention,
    positions  0 0 0 1     and positions count real tokens only.

    The model itself adds the causal mask, which hides later tokens from earlier ones.
    """
    width = max(1, *map(len, sequences))
    ids = torch.tensor([[0] * (width - len(tokens)) + list(tokens) for tokens in sequences], device=device)
    mask = torch.tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences], device=device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return ids, mask, positions


def get_stop_tokens(*sources: Any) -> set[int]:
    """Every EOS id of a tokenizer and of configs. They often disagree, and a model may emit any of them."""
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    return {token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])}


class Model(nn.Module, Engine):
    """A transformers model, `lm`, and its tokenizer."""

    # These three limit the memory.
    micro_batch_tokens = 2048  # in one forward pass over finished responses, including padding
    cache_tokens = 50_000  # in the KV cache
    max_num_seqs = 256  # responses that are sampled at once

    def __init__(self, lm: Any, tokenizer: Any = None):
        super().__init__()
        self.lm = lm.eval()  # no dropout, even in training: the loss must score the distribution that was sampled
        self.tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(lm.name_or_path)
        self.decode_text = partial(self.tokenizer.decode, skip_special_tokens=True)
        self.vocab_size = len(self.tokenizer)  # the output layer is often padded with rows that are not tokens
        self.stop_tokens = get_stop_tokens(self.tokenizer, lm.config.get_text_config(), lm.generation_config)
        # Earlier versions of transformers have the longer name.
        self.cache_name = "cache" if "cache" in signature(lm.forward).parameters else "past_key_values"

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, keep: int, use_cache: bool = False, cache: Any = None
    ) -> tuple[Tensor, Any]:
        """Return the logits of the last `keep` columns, [N, keep, V], and the cache, which now includes `ids`."""
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, self.cache_name: cache}
        output = self.lm(**inputs, logits_to_keep=keep, use_cache=use_cache)
        return output.logits[:, -keep:, : self.vocab_size], output.get(self.cache_name)

    def create_decoder(self, responses: list[Response], max_new_tokens: int) -> AbstractContextManager["Decoder"]:
        return nullcontext(Decoder(self, responses, max_new_tokens))

    def split_micro_batches(self, responses: list[Response]) -> list[list[Response]]:
        """A padded micro-batch has at most `micro_batch_tokens` tokens, unless it is a single longer response."""
        micro_batches: list[list[Response]] = []
        for response in responses:
            extended = [*micro_batches[-1], response] if micro_batches else []
            if extended and len(extended) * max(each.length for each in extended) <= self.micro_batch_tokens:
                micro_batches[-1] = extended
            else:
                micro_batches.append([response])
        return fsdp.pad_micro_batches(micro_batches, self)

    def compute_logits(self, micro_batch: list[Response], temperature: float) -> tuple[Tensor, Tensor]:
        """Return the logits of the response tokens, [T, V], and those tokens, [T].

        The logits at one token predict the next, so the input is the prompt and the response without its last token.
        Below, p is a prompt token, r a response token, and . padding. The last columns align with the targets.

            input     p p p r r        targets   r r r
                      . . p p r                  . r r
        """
        if not micro_batch:  # a dummy prompt with no response adds no loss, but takes part in FSDP's collectives
            micro_batch = [Response([0, 0])]
        ids, mask, positions = left_pad([each.prompt + each.tokens[:-1] for each in micro_batch], self.device)
        targets, is_target, _ = left_pad([each.tokens for each in micro_batch], self.device)
        logits, _ = self(ids, mask, positions, keep=targets.shape[1])
        return apply_temperature(logits[is_target == 1], temperature), targets[is_target == 1]

    def score_tokens(self, micro_batch: list[Response], score_fn: ScoreFunction, temperature: float) -> Tensor:
        logits, tokens = self.compute_logits(micro_batch, temperature)
        return pad_token_values(score_fn(logits, tokens), micro_batch)

    def response_logits(self, responses: list[Response], temperature: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield (span, logits, tokens) for each micro-batch. `span` is its slice of all the responses' tokens."""
        start = 0
        for micro_batch in self.split_micro_batches(responses):
            logits, tokens = self.compute_logits(micro_batch, temperature)
            yield slice(start, start + len(tokens)), logits, tokens
            start += len(tokens)


class Decoder:
    """The KV cache of the responses that are being sampled.

    A token attends to the keys and values of all the tokens before it. Those never change, so the model caches them,
    and each step runs only the newest token. Row i of the cache and of the mask belongs to `running[i]`.
    """

    def __init__(self, model: Model, responses: list[Response], max_new_tokens: int):
        self.model, self.max_new_tokens = model, max_new_tokens
        self.waiting = sorted(responses, key=lambda each: len(each.prompt))  # similar lengths need little padding
        self.running: list[Response] = []

    def schedule(self) -> list[Response]:
        self.evict_finished()
        if self.waiting and not self.running:
            self.admit_waiting()
            self.prefill(self.running)
        return self.running

    def admit_waiting(self) -> None:
        """Start as many waiting responses as the cache could hold if they all reached `max_new_tokens`."""
        self.running = self.waiting[:1]
        for response in self.waiting[1 : self.model.max_num_seqs]:
            if (len(self.running) + 1) * (len(response.prompt) + self.max_new_tokens) > self.model.cache_tokens:
                break
            self.running.append(response)
        self.waiting = self.waiting[len(self.running) :]

    def prefill(self, responses: list[Response]) -> None:
        """Run each prompt once, and copy its row of the cache for every response of its group."""
        self.cache: Any = None  # free the previous cache before the next is allocated
        prompts = list(dict.fromkeys(tuple(response.prompt) for response in responses))
        ids, self.mask, positions = left_pad(prompts, self.model.device)
        logits, self.cache = self.model(ids, self.mask, positions, keep=1, use_cache=True)
        prompt_indices = [prompts.index(tuple(response.prompt)) for response in responses]
        self.first_logits = logits[prompt_indices, 0]
        self.select_rows(prompt_indices)

    def compute_next_logits(self) -> Tensor:
        """Run each response's newest token, which appends its keys and values to the cache: [N, V]."""
        if not self.running[0].tokens:
            return self.first_logits
        ids = torch.tensor([[response.tokens[-1]] for response in self.running], device=self.model.device)  # [N, 1]
        positions = self.mask.sum(1, keepdim=True)  # the number of real tokens before it
        self.mask = torch.cat([self.mask, torch.ones_like(ids)], 1)  # the mask covers the cache and the new token
        logits, self.cache = self.model(ids, self.mask, positions, keep=1, use_cache=True, cache=self.cache)
        return logits[:, 0]

    def evict_finished(self) -> None:
        indices = [i for i, response in enumerate(self.running) if not response.finished]
        if 0 < len(indices) < len(self.running):
            self.select_rows(indices)
        self.running = [self.running[i] for i in indices]

    def select_rows(self, indices: list[int]) -> None:
        """Keep these rows of the cache and of the mask. A repeated index copies its row."""
        index = torch.tensor(indices, device=self.model.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
