"""Atomic writes, locks and JSON Lines logs, so that a killed process loses no completed work."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from plumbing import distributed
from plumbing.errors import InputError


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def acquire_lock(path: Path, protected: Path) -> BaseFileLock:
    """Lock until the result is released or garbage-collected. This process, such as a notebook, may lock it again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.resolve(), thread_local=False, is_singleton=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process is writing {protected}; stop it, or choose another --out") from None
    except OSError as error:
        raise InputError(f"cannot write {protected}; choose another --out ({error})") from None
    return lock


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {path} ({error}); free disk space and run the same command again") from None


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically."""
    partial = path.with_name(path.name + ".partial")
    with report_write_errors(path):
        partial.write_text(text, encoding="utf-8", newline="\n")
        sync_files([partial])
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def format_jsonl(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, format_jsonl(rows))


def append_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with report_write_errors(path), path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(format_jsonl(rows))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Ignore a truncated final line. A missing file has no rows."""
    *lines, last = path.read_bytes().split(b"\n") if path.exists() else [b""]
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"a line of {path} is corrupt ({error}); restore it, or choose another --out") from None
    with suppress(ValueError):
        rows.append(json.loads(last))
    return rows


def describe_size(directory: Path, expected_bytes: int) -> str:
    return f"{sum(file.stat().st_size for file in directory.glob('*')) / 1e9:.1f} of {expected_bytes / 1e9:.1f} GB"


def sync_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("ab") as file:
            os.fsync(file.fileno())


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """All ranks write to a temporary directory, which is renamed to `path` once it is complete.

    A directory cannot be replaced atomically, so if `path` exists, each of its files is, the weights first.
    """
    partial = path.with_name(path.name + ".partial")

    def create_partial() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def commit_partial() -> None:
        sync_files(file for file in partial.iterdir() if file.is_file())
        if not path.exists():
            partial.rename(path)
            return
        for file in sorted(partial.iterdir(), key=lambda file: file.suffix != ".safetensors"):
            file.replace(path / file.name)
        partial.rmdir()

    with report_write_errors(path):
        distributed.run_on_rank_zero(create_partial)
        yield partial
        distributed.run_on_rank_zero(commit_partial)
