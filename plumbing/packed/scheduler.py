"""Continuous batching: decide which responses are in the KV cache, whose memory is allocated once.

A response gets a slot with a few free tokens, not one for its longest possible length. When a slot is full, or when an
eighth of the responses have finished, the slots are reassigned and waiting responses are admitted. Responses that no
longer fit are preempted and prefilled again later, so sampling never runs out of memory.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor

from engine import Decoder
from plumbing.models.plans import Plan
from plumbing.packed import onednn
from plumbing.packed.attention import Layout
from plumbing.packed.packing import PackedBatch, split_by_tokens
from rollouts import Response

MAX_OCCUPANCY = 0.85  # admit responses only up to this fraction of the cache, or they would soon be preempted
Memory = list[tuple[Tensor, Tensor]]  # each layer's keys and values, [tokens, kv_heads, D]
KVWriter = Callable[[int, Tensor, Tensor], None]  # takes a layer's index, keys and values


class PackedRunner(Protocol):
    """What the scheduler and the caches need from a PackedModel."""

    plan: Plan
    micro_batch_tokens: int
    cache_tokens: int
    max_num_seqs: int

    def __call__(self, layout: Layout) -> Tensor: ...

    def compute_logits(self, hidden: Tensor) -> Tensor: ...

    def modules(self) -> Iterator[torch.nn.Module]: ...


class KVCache(Protocol):
    """How one attention kernel lays out its responses in the memory."""

    def attach_memory(self, memory: Memory, max_length: int) -> None: ...

    def release_memory(self) -> None: ...

    def accumulate_sizes(self, responses: list[Response], headroom: int | None = None) -> Iterator[int]:
        """The tokens of memory that the first response needs, the first two, and so on."""

    def assign_slots(self, running: list[Response], admitted: list[Response]) -> None:
        """Divide the memory among these responses, and move the keys and values of the running ones."""

    def can_append(self, response: Response) -> bool: ...

    def create_writer(self, batch: PackedBatch) -> KVWriter:
        """A function that copies a prefill's keys and values to their slots."""

    def compute_logits(self, responses: list[Response]) -> Tensor:
        """Run each response's last token, and cache its keys and values: [N, V]."""


class Scheduler(ExitStack, Decoder):
    def __init__(self, model: PackedRunner, cache: KVCache, responses: list[Response], max_new_tokens: int):
        super().__init__()
        self.model, self.cache, plan, budget = model, cache, model.plan, model.plan.budget
        self.waiting, self.running = sorted(responses, key=lambda each: each.length), list[Response]()
        self.assigned_count = 0  # how many responses were running when the slots were last assigned
        max_length = max((each.length for each in responses), default=1) + max_new_tokens
        *_, worst_case = 0, *cache.accumulate_sizes(self.waiting[::-1][: model.max_num_seqs], max_new_tokens)
        self.capacity = max(max_length, min(model.cache_tokens, int(worst_case / MAX_OCCUPANCY) + 1))
        # Zeros, since the plain kernel would propagate even a masked NaN. The extra token is for the CUDA graphs'
        # padding rows. Separate tensors for each layer's keys and values fit into the memory that the update freed.
        shape = self.capacity + 1, budget.dims.kv_head_count, budget.dims.head_dim
        zeros = partial(torch.zeros, shape, dtype=plan.dtype, device=plan.device)
        self.memory = [(zeros(), zeros()) for _ in range(budget.dims.layer_count)]
        cache.attach_memory(self.memory, max_length)
        if responses:
            free_bytes = budget.free_sampling_bytes - self.capacity * budget.cache_token_bytes
            self.enter_context(onednn.prepack_weights(model.modules(), free_bytes))
        self.callback(self.release_memory)

    def release_memory(self) -> None:
        """Training needs the memory. Compilation leaves a reference cycle that holds the list, so clear it."""
        self.cache.release_memory()
        self.memory.clear()
        torch.cuda.empty_cache()

    def schedule(self) -> list[Response]:
        self.running = [response for response in self.running if not response.finished]
        can_refill = self.waiting and len(self.running) <= self.assigned_count * 7 // 8
        if can_refill or not all(map(self.cache.can_append, self.running)):
            self.preempt_newest()
            self.admit_waiting()
        return self.running

    def count_fitting(self, responses: list[Response], tokens: float) -> int:
        sizes = self.cache.accumulate_sizes(responses[: self.model.max_num_seqs])
        return len(list(takewhile(lambda size: size <= tokens, sizes)))

    def preempt_newest(self) -> None:
        """Preempt the newest responses that do not fit, since they need the least recomputation."""
        count = self.count_fitting(self.running, self.capacity)
        self.running, self.waiting = self.running[:count], self.running[count:] + self.waiting

    def admit_waiting(self) -> None:
        fitting = self.count_fitting(self.running + self.waiting, MAX_OCCUPANCY * self.capacity)
        count = max(1, len(self.running), fitting) - len(self.running)
        admitted, self.waiting = self.waiting[:count], self.waiting[count:]
        self.cache.assign_slots(self.running, admitted)
        self.prefill(admitted)
        self.running = self.running + admitted
        self.assigned_count = len(self.running)

    def prefill(self, responses: list[Response]) -> None:
        """Cache the keys and values of all but each response's last token. A shared prompt is computed once."""
        for micro_batch in split_by_tokens(responses, self.model.micro_batch_tokens):
            batch = PackedBatch(micro_batch, self.model.plan.device, self.model.plan.flash)
            if len(batch.ids):
                batch.write_kv = self.cache.create_writer(batch)
                self.model(batch)

    def compute_next_logits(self) -> Tensor:
        return self.cache.compute_logits(self.running)
