"""The KV cache for flash attention, which reads ragged sequences: each response has a slot of its own length."""

from collections.abc import Iterator
from itertools import accumulate, chain

from torch import Tensor

from plumbing.packed.graphs import GraphRunner
from plumbing.packed.packing import PackedBatch, concatenate_ranges
from plumbing.packed.scheduler import KVCache, KVWriter, Memory, PackedRunner
from rollouts import Response

MIN_HEADROOM = 96  # free tokens in a new slot; with fewer, the slots would be reassigned more often


class FlashCache(KVCache):
    def __init__(self, model: PackedRunner, max_new_tokens: int):
        self.model, self.max_new_tokens = model, max_new_tokens
        self.slots: dict[Response, range] = {}

    def attach_memory(self, memory: Memory, max_length: int) -> None:
        self.memory, self.graphs = memory, GraphRunner(self.model, memory, max_length)

    def release_memory(self) -> None:
        del self.graphs

    def compute_slot_size(self, response: Response, headroom: int) -> int:
        return min(len(response.prompt) + self.max_new_tokens, response.length + headroom)

    def accumulate_sizes(self, responses: list[Response], headroom: int | None = None) -> Iterator[int]:
        return accumulate(self.compute_slot_size(response, headroom or MIN_HEADROOM) for response in responses)

    def assign_slots(self, running: list[Response], admitted: list[Response]) -> None:
        responses, source = running + admitted, self.get_slot_mapping(running)
        free_tokens = len(self.memory[0][0]) - 1 - sum(response.length for response in responses)
        headroom = max(MIN_HEADROOM, free_tokens // len(responses))
        ends = dict(zip(responses, self.accumulate_sizes(responses, headroom), strict=True))
        self.slots = {each: range(end - self.compute_slot_size(each, headroom), end) for each, end in ends.items()}
        target = self.get_slot_mapping(running)
        for tensor in chain(*self.memory) if running else []:
            tensor[target] = tensor[source]

    def get_slot_mapping(self, responses: list[Response]) -> Tensor:
        """The memory index of every token but each response's last."""
        return concatenate_ranges([self.slots[each][: each.length - 1] for each in responses], self.model.plan.device)

    def can_append(self, response: Response) -> bool:
        return response.length <= len(self.slots[response])

    def create_writer(self, batch: PackedBatch) -> KVWriter:
        source = concatenate_ranges(chain(*batch.sequences), batch.device)
        target = self.get_slot_mapping(batch.responses)

        def write_kv(layer: int, k: Tensor, v: Tensor) -> None:
            keys, values = self.memory[layer]
            keys[target], values[target] = k[source], v[source]

        return write_kv

    def compute_logits(self, responses: list[Response]) -> Tensor:
        ids, positions = (
            [(each.tokens or each.prompt)[-1] for each in responses],
            [each.length - 1 for each in responses],
        )
        return self.graphs.compute_logits(ids, positions, [self.slots[each].start for each in responses])
