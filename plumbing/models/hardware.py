"""Choices that depend on the machine: the compute dtype, the attention kernel, and the available memory."""

import ctypes
import math
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from plumbing import distributed
from plumbing.errors import InputError

PROCESS_BYTES = 10**9  # Python and its libraries
TRIM_FRACTION = 0.4  # of the memory; a process that has used more trims its heap between phases
MIN_PARALLEL_PARAMETERS = 10**6
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
CGROUP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def has_native_bfloat16(device: torch.device) -> bool:
    """Elsewhere it is emulated, and slower than float32, though a T4 reports that it is supported."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def select_compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if has_native_bfloat16(device) else torch.float32
    return getattr(torch, name)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    supported = device.type == "cuda" and dtype == torch.bfloat16 and has_native_bfloat16(device)
    return supported and torch.backends.cuda.is_flash_attention_available()


def require_compiler() -> None:
    """Triton builds a small C module for its kernels, and would otherwise fail in the middle of the first step."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise InputError("compiling the layers needs a C compiler; install gcc, or use --attention plain")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        raise InputError("compiling the layers needs Python's headers; install python3-dev, or use --attention plain")


def read_cgroup_limits() -> Iterator[int]:
    """Docker, Kubernetes and SLURM limit a control group, or one above it. Linux has two layouts for them."""
    for line in CGROUP.read_text().splitlines() if CGROUP.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for directory in (Path(group), *Path(group).parents):
            path = CGROUPS / controllers / directory.relative_to("/") / name
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def get_available_memory(device: torch.device) -> float:
    """The bytes that this rank has for new tensors. Windows has no sysconf, so nothing is refused there."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return min(
            free, total * torch.cuda.get_per_process_memory_fraction(device.index) - torch.cuda.memory_reserved()
        )
    if not hasattr(os, "sysconf"):
        return math.inf
    # Not the currently free memory: batch sizes determine the order of sampling, which a resumed run must repeat.
    total = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *read_cgroup_limits()])
    return total / distributed.get_launcher_variable("LOCAL_WORLD_SIZE", 1) - PROCESS_BYTES


def retain_freed_memory() -> None:
    """glibc unmaps each large tensor when it is freed, and the page faults that follow take a sixth of an update."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def release_freed_memory(device: torch.device) -> None:
    """Retained memory fragments, so a large process returns it to the kernel between phases."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        import resource  # Windows has none

        if 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > TRIM_FRACTION * get_available_memory(device):
            ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def limit_threads(parameter_count: int) -> Iterator[None]:
    """A tiny model gains nothing from more threads, and they stall each other whenever another process has a core."""
    previous = torch.get_num_threads()
    if limited := parameter_count < MIN_PARALLEL_PARAMETERS and previous > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if limited:
            torch.set_num_threads(previous)
