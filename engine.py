"""What the lessons need from a model: next-token logits to sample from, and differentiable log-probs to train on.

An engine holds a transformers model and provides both. stock.py is the engine to read. plumbing/packed/ computes the
same values faster.

Shapes: N responses in a micro-batch, L tokens in the longest of them, T tokens in total, V tokens in the vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from rollouts import Response

ScoreFunction = Callable[[Tensor, Tensor], Tensor]  # logits [T, V] and the tokens that they predict [T] -> [T]


def token_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """log pi(token). [T, V], [T] -> [T]."""
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


def apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


class Decoder(Protocol):
    """The KV cache of the responses that are being sampled."""

    def schedule(self) -> list[Response]:
        """Evict finished responses, prefill waiting ones that fit, and return the running ones. Empty at the end."""

    def compute_next_logits(self) -> Tensor:
        """The next-token logits of the running responses: [N, V]."""


class Engine(Protocol):
    stop_tokens: set[int]
    max_num_seqs: int  # the most responses that are sampled at once
    decode_text: Callable[[list[int]], str]

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]: ...

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def create_decoder(self, responses: list[Response], max_new_tokens: int) -> AbstractContextManager[Decoder]: ...

    def split_micro_batches(self, responses: list[Response]) -> list[list[Response]]:
        """Split `responses`, in order, into micro-batches of whole responses that fit in memory.

        Under FSDP every rank must run the same number, so some may be empty. Run those too.
        """

    def score_tokens(self, micro_batch: list[Response], score_fn: ScoreFunction, temperature: float) -> Tensor:
        """score_fn(logits / temperature, tokens) at each response token: [N, L], right-padded with 0."""

    def compute_logprobs(self, micro_batch: list[Response], temperature: float) -> Tensor:
        """log pi of each response token: [N, L], right-padded with 0."""
        return self.score_tokens(micro_batch, token_logprobs, temperature)
