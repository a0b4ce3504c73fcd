"""Select this rank's device, start and destroy the process group, and run a function on rank 0 only."""

import atexit
import faulthandler
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import fsdp
from plumbing.errors import InputError


def get_launcher_variable(name: str, default: int) -> int:
    """A variable that torchrun sets. A cluster may set RANK for a single process, so MASTER_ADDR is required too."""
    return int(os.environ.get(name, default)) if {"RANK", "MASTER_ADDR"} <= os.environ.keys() else default


def has_gpu() -> bool:
    """Query the driver too, since torch does not report a GPU that it cannot use."""
    if torch.cuda.is_available():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not shutil.which("nvidia-smi"):
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def select_gpu() -> torch.device:
    device = torch.device("cuda", get_launcher_variable("LOCAL_RANK", 0))
    if 0 < torch.cuda.device_count() < (process_count := get_launcher_variable("LOCAL_WORLD_SIZE", 1)):
        raise InputError(
            f"torch sees {torch.cuda.device_count()} GPUs and needs {process_count}; start fewer processes"
        )
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # an old driver, an old GPU, or torch's CPU build
        raise InputError(
            f"torch {torch.__version__} cannot use the GPU ({str(error).splitlines()[0]}); "
            "install a build of torch that supports its driver and architecture, or use --device cpu"
        ) from None
    torch.cuda.set_device(device)
    return device


def init_device(name: str) -> torch.device:
    """Under torchrun, also join the process group: NCCL for CUDA tensors, and gloo for everything else."""
    if name == "auto":
        name = "cuda" if has_gpu() else "cpu"
    device = select_gpu() if name == "cuda" else torch.device(name)
    if get_launcher_variable("WORLD_SIZE", 0) and not dist.is_initialized():
        # Ranks sample independently, so one may wait a long time for another.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=4))
        atexit.register(destroy_process_group)
    if device.type == "mps" and (fsdp.get_world_size() > 1 or not torch.backends.mps.is_available()):
        raise InputError("--device mps needs an Apple GPU and a single process; use --device cpu")
    return device


def destroy_process_group() -> None:
    # After an error on this rank only, NCCL would wait for the others, and torchrun would never see the failure.
    faulthandler.dump_traceback_later(60, exit=True)
    dist.destroy_process_group()
    time.sleep(0.5)  # gloo's threads free their last tensors late, and abort the process if Python has exited by then


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Every rank returns the function's result, or raises its InputError."""
    result: Any = None
    try:
        result = function() if fsdp.get_rank() == 0 else None
    except InputError as error:
        result = error
    result = fsdp.all_gather(result)[0]
    if isinstance(result, InputError):
        raise result
    return result
