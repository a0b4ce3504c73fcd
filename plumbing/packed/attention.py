"""The attention kernels, and the function through which transformers' layers reach them.

Queries are [T, heads, D]; keys and values are [T, kv_heads, D]. Neither kernel repeats the keys for each head.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

QUERY_BLOCK = 128  # smaller blocks compute fewer masked scores, and need more calls


class Layout(Protocol):
    """What a forward pass runs on: a packed micro-batch, or one decoding step."""

    ids: Tensor
    positions: Tensor
    output_indices: Any  # the indices of the hidden states to return, or None for all
    windows: Sequence[int | None] = ()  # each layer's sliding window; the model sets this before a forward pass

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor: ...


def attend_with_layout(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, layout: Layout, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    output = layout.attend(module.layer_idx, q, k, v, scaling or q.shape[-1] ** -0.5)
    return output.reshape(1, *q.shape), None


def compute_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    max_lengths: tuple[int, int],
    scale: float,
    window: int | None,
    used_keys: Tensor | None = None,
) -> Tensor:
    """Causal attention over ragged segments, whose last query and last key are the same token.

    `starts` is [2, segments + 1], for queries and for keys. `used_keys` counts the keys of segments that leave gaps.
    torch's public varlen_attn wraps this call, but takes `used_keys` and grouped heads only from 2.13 on.
    """
    kernel = torch.ops.aten._flash_attention_forward
    options = {"scale": scale, "seqused_k": used_keys}
    if window:
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    return kernel(q, k, v, starts[0], starts[1], *max_lengths, 0.0, True, False, **options)[0]


def compute_plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """softmax(q k + bias) v. In bfloat16 on a CPU, the two products are 2 to 3 times as fast as torch's fused kernel.

    q is [kv_heads, ..., queries, heads per kv head, D], and scaled; k and v are [kv_heads, ..., keys, D];
    bias is [..., queries, 1, keys].
    """
    scores = (q.flatten(-3, -2) @ k.mT).unflatten(-2, q.shape[-3:-1]) + bias
    return (scores.softmax(-1).flatten(-3, -2) @ v).view(q.shape)


def build_attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where a key is visible, and minus infinity elsewhere. [..., queries, keys] -> [..., queries, 1, keys]."""
    return torch.where(visible, 0, -torch.inf).to(dtype).unsqueeze(-2)


class QueryBlocks:
    """Ragged segments for the plain kernel: each block of queries gathers the keys that it attends to."""

    def __init__(
        self,
        queries: list[int],
        keys: list[int],
        key_index: Tensor,
        positions: Tensor,
        window: int | None,
        dtype: torch.dtype,
    ):
        tokens = torch.arange(sum(queries), device=key_index.device)
        query_segment, key_segment = (torch.repeat_interleave(tokens.new_tensor(n)) for n in (queries, keys))
        attends_to = tokens.new_zeros(len(keys), len(tokens), dtype=torch.bool)
        attends_to[key_segment, key_index] = True
        key_indices, self.biases = [], []
        for block in tokens.split(QUERY_BLOCK):
            visible = attends_to[query_segment[block]] & (tokens <= block[:, None])
            if window:
                visible &= positions > positions[block, None] - window
            key_indices.append(tokens[visible.any(0)])
            self.biases.append(build_attention_bias(visible[:, key_indices[-1]], dtype))
        # One gather for all blocks keeps the backward pass to one scatter.
        self.index, self.sizes = torch.cat(key_indices), [len(indices) for indices in key_indices]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        blocks = (q * scale).unflatten(1, (k.shape[1], -1)).transpose(0, 1).split(QUERY_BLOCK, 1)
        keys, values = (x.index_select(0, self.index).transpose(0, 1).split(self.sizes, 1) for x in (k, v))
        return torch.cat(
            [out.transpose(0, 1) for out in map(compute_plain_attention, blocks, keys, values, self.biases)]
        )
