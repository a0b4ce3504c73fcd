"""Convert trained weights to bfloat16 without losing the training.

A start model in bfloat16 lies exactly on that format's grid. Rounding to nearest therefore returns every weight that
moved by less than half a grid step to where it started. Stochastic rounding is unbiased, so it keeps such updates.
"""

import zlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def round_to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a CPU tensor. To bfloat16: add 16 random bits below its last digit, and truncate them."""
    if dtype != torch.bfloat16 or tensor.dtype == dtype:
        return tensor.to(dtype)
    bits = tensor.detach().float().flatten().numpy().view(np.uint32)
    # Seeded by the values: equal tensors round equally, and the noise is independent of any earlier rounding.
    noise = np.random.default_rng(zlib.crc32(bits.data)).integers(2**16, size=len(bits), dtype=np.uint16)
    noisy = bits + noise
    noisy >>= 16
    return torch.from_numpy(noisy.astype(np.uint16)).view(dtype).view(tensor.shape)


def find_main_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The most frequent floating-point dtype."""
    return Counter(dtype for dtype in dtypes if dtype.is_floating_point).most_common(1)[0][0]
