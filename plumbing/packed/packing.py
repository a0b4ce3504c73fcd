"""Concatenate responses, with no padding, and with each shared piece of a prompt only once.

    [common prefix] [prompt 1] [response] [response] ... [prompt 2] [response] ...

Each bracket is a segment, which attends to itself and to the segments that precede it in its own sequence. A
response's segment starts with its prompt's last token, so its hidden states predict exactly its tokens. Equal responses
to a prompt, which are common where responses are short, share a segment.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from plumbing.packed.attention import Layout, QueryBlocks, compute_flash_attention
from rollouts import Response

Segment = tuple[tuple[int, ...], ...]  # the tokens of each segment before it, and then its own


def concatenate_ranges(ranges: Iterable[range], device: torch.device) -> Tensor:
    """The indices of all the ranges in one tensor, without a Python loop over each."""
    starts, lengths = torch.tensor([(r.start, len(r)) for r in ranges], dtype=torch.long).view(-1, 2).T
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return (shifts + torch.arange(len(shifts))).to(device)


def count_common_tokens(sequences: list[tuple[int, ...]]) -> int:
    """The length of the prefix that all sequences share."""
    first, last = min(sequences, default=()), max(sequences, default=())
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


def split_segments(responses: list[Response]) -> list[list[Segment]]:
    """Each response's common prefix, rest of the prompt, and response. Segments that are equal are computed once."""
    prompts = [tuple(response.prompt[:-1]) for response in responses]
    prefix_length = count_common_tokens(prompts)
    pieces = [
        (p[:prefix_length], p[prefix_length:], (r.prompt[-1], *r.tokens)[:-1])
        for p, r in zip(prompts, responses, strict=True)
    ]
    return [[path[:1], path[:2], path] for path in pieces]


def split_by_tokens(responses: list[Response], max_tokens: int) -> list[list[Response]]:
    """Split `responses`, in order, into micro-batches of at most `max_tokens` tokens, or one longer response."""
    micro_batches: list[list[Response]] = []
    token_count, seen = 0, set[Segment]()
    for response, path in zip(responses, split_segments(responses), strict=True):
        token_count += sum(len(segment[-1]) for segment in path if segment not in seen)
        if not micro_batches or token_count > max_tokens:
            micro_batches.append([])
            token_count, seen = response.length - 1, set()
        micro_batches[-1].append(response)
        seen.update(path)
    return micro_batches


class PackedBatch(Layout):
    """One micro-batch."""

    def __init__(self, responses: list[Response], device: torch.device, flash: bool):
        self.responses, self.device, self.flash = responses, device, flash
        self.write_kv: Callable[[int, Tensor, Tensor], None] | None = None  # set for a prefill
        self.blocks: dict[int | None, QueryBlocks] = {}  # for each window
        paths, ids = split_segments(responses), list[int]()
        ranges: dict[Segment, list[range]] = {(): []}  # a segment's sequence as ranges of ids; the last is its own
        # With no responses, a dummy segment adds no gradient, but takes part in FSDP's collectives.
        for segment in dict.fromkeys(chain(*paths)) or [((0, 0),)]:
            ranges[segment] = [*ranges[segment[:-1]], range(len(ids), len(ids) + len(segment[-1]))]
            ids += segment[-1]
        self.sequences = [ranges[path[-1]] for path in paths]

        computed = [sequence for sequence in ranges.values() if sequence and sequence[-1]]
        self.query_lengths = [len(sequence[-1]) for sequence in computed]
        self.key_lengths = [sum(map(len, sequence)) for sequence in computed]
        self.key_index = concatenate_ranges(chain(*computed), device)
        self.ids = torch.tensor(ids, dtype=torch.long, device=device)
        self.positions = concatenate_ranges(
            [range(k - q, k) for q, k in zip(self.query_lengths, self.key_lengths, strict=True)], device
        )
        self.output_indices = concatenate_ranges([sequence[-1] for sequence in self.sequences], device)
        self.targets = torch.tensor(
            [token for response in responses for token in response.tokens], dtype=torch.long, device=device
        )

    @cached_property
    def cumulative_lengths(self) -> Tensor:
        lengths = torch.tensor([[0, *self.query_lengths], [0, *self.key_lengths]])
        return lengths.cumsum(1, dtype=torch.int32).to(self.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if self.write_kv:
            self.write_kv(layer, k, v)
        lengths, window = (self.query_lengths, self.key_lengths), self.windows[layer]
        if not self.flash:
            if window not in self.blocks:
                self.blocks[window] = QueryBlocks(*lengths, self.key_index, self.positions, window, q.dtype)
            return self.blocks[window].attend(q, k, v, scale)
        k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        return compute_flash_attention(
            q, k, v, self.cumulative_lengths, (max(lengths[0]), max(lengths[1])), scale, window
        )
