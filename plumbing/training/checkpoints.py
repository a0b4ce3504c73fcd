"""Save and restore the policy, the teacher and Adam, on any number of ranks.

The data order, the random state and both schedules follow from the seed and the step, so the step restores them.
"""

import pickle
import re
import shutil
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import fsdp
from plumbing import distributed
from plumbing.console import print_rank_zero
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models.managed import ManagedModel
from plumbing.storage import files, migrations

SAVE_INTERVAL = 300  # seconds between checkpoints by default, or 25 times the last save if that is longer
ALLOWED_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Metadata(Index)?|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout"
    r"|torch:(Size|float32)|pathlib(\._local)?:(Posix|Windows)Path"
)


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not ALLOWED_CLASSES.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}, which a checkpoint never holds")
        return super().find_class(module, name)


class RestrictedReader(dcp.FileSystemReader):
    """torch unpickles a checkpoint's index without restrictions, which would run whatever code it names."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = MetadataUnpickler(file).load()
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds objects other than tensors")
        return metadata


def list_steps(out: Path) -> list[int]:
    """The steps of the complete checkpoints, oldest first."""
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit())


@contextmanager
def unwrap_errors() -> Iterator[None]:
    """torch wraps every rank's error, with its traceback, in one that is not an Exception."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is a supported case
            yield
    except dcp.CheckpointException as error:
        raise OSError(next(iter(error.failures.values()))[0]) from None


def verify_checkpoint(directory: Path) -> str:
    """Describe the first fault in this rank's partition of the files. torch never reads its checksums."""
    path = directory / "checkpoint.json"
    try:
        expected = migrations.check_format(files.read_json(path), path)
        path = directory / ".metadata"
        index = RestrictedReader(directory).read_metadata()
        if migrations.has_index_checksum(expected) and files.hash_file(path) != expected["index"]:
            raise ValueError("its checksum is wrong")
        for name in fsdp.partition_by_rank(sorted({entry.relative_path for entry in index.storage_data.values()})):
            path = directory / name
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
    except Exception as error:  # corrupt bytes raise errors of every kind
        return f"{path} ({error})"
    return ""


class Checkpoints:
    """`state` holds the live tensors, by the names that they have in a checkpoint."""

    def __init__(self, out: Path, cfg: Config, policy: ManagedModel, optimizer: torch.optim.Optimizer):
        self.out, self.cfg, self.timer, self.step = out, cfg, policy.plan.timer, 0
        self.next_save_time = time.monotonic() + SAVE_INTERVAL
        self.state: dict[str, torch.Tensor] = {}
        for name, weight in policy.lm.named_parameters():
            self.state[f"policy.{name}"] = weight.detach()
            # Create Adam's state now, so that a checkpoint can fill it and the first KV cache leaves room for it.
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.zeros((), device=policy.device), **moments}
            self.state |= {f"adam.{name}.{key}": value for key, value in optimizer.state[weight].items()}

    def add_teacher(self, teacher: ManagedModel) -> None:
        self.state |= {f"teacher.{name}": weight.detach() for name, weight in teacher.lm.named_parameters()}

    def load_latest(self, load_teacher: Callable[[], object]) -> int:
        """Load the newest checkpoint, and return its step; 0 if there is none. Add the teacher if it has one."""
        if step := distributed.run_on_rank_zero(lambda: max(list_steps(self.out), default=0)):
            directory = self.out / "checkpoints" / f"step-{step}"
            if fault := max(fsdp.all_gather(verify_checkpoint(directory))):
                raise InputError(f"cannot read {fault}; restore it, or choose another --out")
            if any(
                key.startswith("teacher.") for key in RestrictedReader(directory).read_metadata().state_dict_metadata
            ):
                load_teacher()
            try:
                with unwrap_errors():
                    dcp.load(self.state, storage_reader=RestrictedReader(directory))
            except OSError as error:
                raise InputError(f"cannot read {directory} ({error}); restore it, or choose another --out") from None
            print_rank_zero(f"Resuming after step {step}.")
        self.step = step
        return step

    def is_due(self, step: int) -> bool:
        if self.cfg.save_every is not None:
            return self.cfg.is_due(step, self.cfg.save_every)
        return any(fsdp.all_gather(time.monotonic() > self.next_save_time)) or step == self.cfg.steps

    def save_step(self, step: int) -> None:
        start = time.monotonic()
        path = self.out / "checkpoints" / f"step-{step}"
        with files.report_write_errors(path), unwrap_errors():
            distributed.run_on_rank_zero(self.delete_old_checkpoints)
            with files.atomic_directory(path) as directory:
                size = sum(tensor.numel() * tensor.element_size() for tensor in self.state.values())
                self.timer.begin("saving", lambda: files.describe_size(directory, size))
                # A file for each tensor: the writer keeps a file's tensors in host memory until it closes the file.
                dcp.save(self.state, storage_writer=dcp.FileSystemWriter(directory, single_file_per_rank=False))
                distributed.run_on_rank_zero(
                    lambda: files.write_json(
                        directory / "checkpoint.json",
                        {"format": migrations.FORMAT, "index": files.hash_file(directory / ".metadata")},
                    )
                )
                distributed.run_on_rank_zero(lambda: files.sync_files(self.out.glob("*.jsonl")))
            distributed.run_on_rank_zero(self.delete_old_checkpoints)
        self.step = step
        self.next_save_time = time.monotonic() + max(SAVE_INTERVAL, 25 * (time.monotonic() - start))

    def delete_old_checkpoints(self) -> None:
        """Keep only the newest complete checkpoint."""
        newest = f"step-{max(list_steps(self.out), default=0)}"
        for path in self.out.glob("checkpoints/step-*"):
            if path.name != newest:
                shutil.rmtree(path)
