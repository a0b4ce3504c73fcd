"""The KV cache for the plain kernel, which reads padded batches. Shared tokens are stored only once.

    prefix      [kv_heads, prefix_length, D]                           what all prompts share, such as few-shot examples
    prompts     [kv_heads, groups, prompt_width, D]                    the rest of each prompt, without its last token
    responses   [kv_heads, groups * group_size, response_width, D]     a slot for each response, from that token on

The kernel reads whole slots, so they have little headroom.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from plumbing.packed.attention import Layout, build_attention_bias
from plumbing.packed.packing import PackedBatch, concatenate_ranges, count_common_tokens
from plumbing.packed.scheduler import KVCache, KVWriter, Memory, PackedRunner
from rollouts import Response

MIN_HEADROOM = 32  # free tokens in a new slot
MIN_SAVED_TOKENS = 512  # a separate prefix costs two more products in each layer


class Shape(NamedTuple):
    prefix_length: int = 0
    group_count: int = 0
    group_size: int = 0
    prompt_width: int = 0
    response_width: int = 0

    @property
    def token_count(self) -> int:
        return self.prefix_length + self.group_count * (self.prompt_width + self.group_size * self.response_width)


class PlainCache(KVCache):
    def __init__(self, model: PackedRunner, responses: list[Response], max_new_tokens: int):
        self.model, self.max_new_tokens, self.shape = model, max_new_tokens, Shape()
        prompts = list({tuple(response.prompt[:-1]) for response in responses})
        common_length = count_common_tokens(prompts)
        self.prefix_length = common_length if common_length * (len(prompts) - 1) >= MIN_SAVED_TOKENS else 0
        self.slots: dict[Response, int] = {}
        self.prompt_ids: dict[tuple[int, ...], int] = {}
        self.group_ids: dict[Response, int] = {}
        self.views: list[list[tuple[Tensor, Tensor, Tensor]]] = []  # each layer's keys and values, in those three parts

    def attach_memory(self, memory: Memory, max_length: int) -> None:
        self.memory = memory

    def release_memory(self) -> None:
        self.views.clear()

    def get_group_id(self, response: Response) -> int:
        """Equal for responses to equal prompts. Each prompt is hashed only once."""
        if response not in self.group_ids:
            self.group_ids[response] = self.prompt_ids.setdefault(tuple(response.prompt), len(self.prompt_ids))
        return self.group_ids[response]

    def select_one_per_group(self, responses: list[Response]) -> list[Response]:
        """The first response of each group."""
        leaders: dict[int, Response] = {}
        for response in responses:
            leaders.setdefault(self.get_group_id(response), response)
        return list(leaders.values())

    def accumulate_shapes(self, responses: list[Response], headroom: int | None = None) -> Iterator[Shape]:
        """The shape that the first response needs, the first two, and so on."""
        counts, group_size, prompt_width, response_width = Counter[int](), 0, 0, 0
        for response in responses:
            counts[group_id := self.get_group_id(response)] += 1
            group_size, prompt_width = (
                max(group_size, counts[group_id]),
                max(prompt_width, len(response.prompt) - 1 - self.prefix_length),
            )
            width = len(response.tokens) + (headroom or max(MIN_HEADROOM, len(response.tokens) // 16))
            response_width = max(response_width, min(self.max_new_tokens, width))
            yield Shape(self.prefix_length, len(counts), group_size, prompt_width, response_width)

    def accumulate_sizes(self, responses: list[Response], headroom: int | None = None) -> Iterator[int]:
        return (shape.token_count for shape in self.accumulate_shapes(responses, headroom))

    def split_memory(self, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (heads, dim), (prefix_length, group_count, group_size, prompt_width, width) = tensor.shape[1:], self.shape
        sizes = [prefix_length, group_count * prompt_width, group_count * group_size * width]
        prefix, prompts, responses = tensor[: sum(sizes)].split(sizes)
        return (
            prefix.view(heads, prefix_length, dim),
            prompts.view(heads, group_count, prompt_width, dim),
            responses.view(heads, group_count * group_size, width, dim),
        )

    def assign_slots(self, running: list[Response], admitted: list[Response]) -> None:
        old_shape, old_views, old_slots = self.shape, self.views, self.get_slots(running)
        old_groups = self.get_slots(self.select_one_per_group(running)) // (old_shape.group_size or 1)
        *_, self.shape = self.accumulate_shapes(running + admitted)
        leaders = self.select_one_per_group(running + admitted)
        next_slot = {self.get_group_id(leader): i * self.shape.group_size for i, leader in enumerate(leaders)}
        for response in running + admitted:
            self.slots[response] = next_slot[self.get_group_id(response)]
            next_slot[self.get_group_id(response)] += 1
        self.views = [[self.split_memory(keys), self.split_memory(values)] for keys, values in self.memory]
        if not running:
            return
        slots, (*_, prompt_width, response_width) = self.get_slots(running), map(min, old_shape, self.shape)
        for old, (_, prompts, responses) in zip(chain(*old_views), chain(*self.views), strict=True):
            # The old and new views overlap, so read both parts before writing either.
            moved = old[1][:, old_groups, :prompt_width], old[2][:, old_slots, :response_width]
            prompts[:, : len(old_groups), :prompt_width], responses[:, slots, :response_width] = moved

    def get_slots(self, responses: list[Response]) -> Tensor:
        return torch.tensor([self.slots[each] for each in responses], dtype=torch.long, device=self.model.plan.device)

    def can_append(self, response: Response) -> bool:
        return len(response.tokens) < self.shape.response_width

    def create_writer(self, batch: PackedBatch) -> KVWriter:
        sequences, device = dict(zip(batch.responses, batch.sequences, strict=True)), batch.device

        def build_index(rows: Tensor, lengths: list[int]) -> tuple[slice, Tensor, Tensor]:
            repeats = torch.tensor(lengths, device=device)
            return slice(None), rows.repeat_interleave(repeats), concatenate_ranges(map(range, lengths), device)

        leaders = self.select_one_per_group(batch.responses)
        groups = self.get_slots(leaders) // self.shape.group_size
        sources = [concatenate_ranges(sequences[leader][:-1], device) for leader in leaders]
        prefix_source = sources[0][: self.prefix_length]
        prompt_source = torch.cat([source[self.prefix_length :] for source in sources])
        prompt_target = build_index(groups, [len(source) - self.prefix_length for source in sources])
        response_target = build_index(self.get_slots(batch.responses), [len(each.tokens) for each in batch.responses])

        def write_kv(layer: int, k: Tensor, v: Tensor) -> None:
            for (prefix, prompts, responses), x in zip(self.views[layer], (k, v), strict=True):
                prefix.copy_(x[prefix_source].transpose(0, 1))
                prompts[prompt_target] = x[prompt_source].transpose(0, 1)
                responses[response_target] = x[batch.output_indices].transpose(0, 1)

        return write_kv

    def compute_logits(self, responses: list[Response]) -> Tensor:
        step = PlainStep(self, responses)
        with torch.inference_mode():  # a step is thousands of small operations, and this reduces their overhead
            hidden = self.model(step)
        return self.model.compute_logits(hidden)[step.inverse_indices]


class PlainStep(Layout):
    """One decoding step. Responses with equal tokens so far, which are common early in a group, are computed once."""

    output_indices = None

    def __init__(self, cache: PlainCache, responses: list[Response]):
        self.cache, shape, device = cache, cache.shape, cache.model.plan.device
        histories = [(cache.get_group_id(response), *response.tokens) for response in responses]
        distinct = {history: i for i, history in enumerate(histories)}
        numbers = {history: i for i, history in enumerate(distinct)}
        inverse = [numbers[history] for history in histories]
        self.inverse_indices = torch.tensor(inverse, device=device) if len(distinct) < len(responses) else slice(None)

        rows = [((r.tokens or r.prompt)[-1], r.length - 1, cache.slots[r], len(r.tokens)) for r in responses]
        inputs = torch.tensor(rows, device=device).T.contiguous()
        self.slot_mapping = slice(None), inputs[2], inputs[3]
        self.ids, self.positions, self.slots, columns = inputs[:, list(distinct.values())]
        self.biases: dict[int | None, Tensor] = {}  # for each window

        # The position of every key that each slot's query is multiplied with: [slots, keys].
        # An empty slot acts as a response that has just begun, so it sees at least one key, and gives no NaN.
        slot_count, prompt_end = shape.group_count * shape.group_size, shape.prefix_length + shape.prompt_width
        self.query_positions, response_starts = inputs.new_full((2, slot_count, 1), shape.prefix_length)
        self.query_positions[self.slots, 0], response_starts[self.slots, 0] = self.positions, self.positions - columns
        in_prompt = torch.arange(prompt_end, device=device).expand(slot_count, -1)
        in_prompt = in_prompt.where(in_prompt < response_starts, self.query_positions + 1)  # padding is in the future
        in_response = response_starts + torch.arange(shape.response_width, device=device)
        self.key_positions = torch.cat([in_prompt, in_response], -1)

    def get_bias(self, window: int | None) -> Tensor:
        if window not in self.biases:
            distance = self.query_positions - self.key_positions
            visible = (distance >= 0) & (distance < (window or math.inf))
            self.biases[window] = build_attention_bias(visible, self.cache.model.plan.dtype)
        return self.biases[window]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """One softmax over the three parts of the cache, with separate matrix products for each."""
        (prefix_keys, prompt_keys, keys), (prefix_values, prompt_values, values) = self.cache.views[layer]
        keys[self.slot_mapping] = k[self.inverse_indices].transpose(0, 1)
        values[self.slot_mapping] = v[self.inverse_indices].transpose(0, 1)
        heads, slot_count, _, dim = keys.shape
        start, group_count, _, width, _ = self.cache.shape
        q = (q * scale).unflatten(1, (heads, -1)).transpose(0, 1)
        q = q.new_zeros(heads, slot_count, *q.shape[2:]).index_copy_(1, self.slots, q)  # [kv_heads, slots, heads, D]
        scores = [(q.view(heads, group_count, -1, dim) @ prompt_keys.mT).view(*q.shape[:3], width), q @ keys.mT]
        if start:
            scores.insert(0, (q.view(heads, -1, dim) @ prefix_keys.mT).view(*q.shape[:3], start))
        weights = torch.cat(scores, -1).add_(self.get_bias(self.windows[layer])).softmax(-1)
        from_prompts = weights[..., start : start + width].unflatten(1, (group_count, -1)).flatten(2, 3) @ prompt_values
        output = (weights[..., start + width :] @ values).add_(from_prompts.view(q.shape))
        if start:
            output += (weights[..., :start].flatten(1, 2) @ prefix_values).view(q.shape)
        return output.transpose(0, 1).index_select(0, self.slots)
