"""The versions of the stored formats, and everything that opening an earlier one requires.

1   The first release. A model was identified by its name and the last 64 KB of its weight files.
2   A model's digest included its optional files, and code was identified by its syntax tree. Exports were float32, and
    LoRA exports had a file corewarding.adapters. Rows with escaped LaTeX were dropped.
3   Code is identified by its bytes. `initial_format` records the format in which resumed work began.
"""

import copy
import os
from itertools import compress, product
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

import lora
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.storage import files

Record = dict[str, Any]
FORMAT = 3  # of config.json, checkpoints, scores.json, rephrase.py's log and corewarding.json
SETTINGS_ADDED_LATER = ("answer_pattern", "question_template", "thinking", "lora_rank")  # earlier work had the defaults
MERGED_ADAPTERS = "corewarding.adapters"


def check_format(record: Any, path: Path) -> Record:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise InputError(f"{path.parent} holds something other than a run; choose another --out")
    if record["format"] > FORMAT:
        raise InputError(f"{path} was written by a later release, in format {record['format']}; upgrade to open it")
    return record


def read_record(path: Path) -> Record:
    """One of our JSON files, in a format that this release can open. Empty if the file does not exist."""
    try:
        return check_format(files.read_json(path), path) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"cannot read {path} ({error}); restore it, or choose another --out") from None


def get_initial_format(record: Record) -> int:
    return record.get("initial_format") or record.get("format", FORMAT)


def began_before_format_3(record: Record) -> bool:
    return get_initial_format(record) < 3


def migrate_config(cfg: Config, record: Record) -> Config:
    """A copy of `cfg` under which stored work reads the questions that it began with."""
    migrated = copy.copy(cfg)
    migrated.drop_repaired_rows = began_before_format_3(record)
    return migrated


def has_source_digests(record: Record) -> bool:
    """Whether the record's "code" can be compared with today's digests."""
    return record["format"] >= 3


def has_index_checksum(checkpoint_record: Record) -> bool:
    return checkpoint_record["format"] >= 2


def migrate_settings(old: Record, version: int, new: Record, model: str, hashes: tuple[list[str], list[str]]) -> Record:
    """Rewrite stored settings in today's terms. `hashes` are those of the model's config files and weight files."""
    old = {name: getattr(Config, name) for name in SETTINGS_ADDED_LATER if name in new} | old
    if version == 1:
        tail_digest = hash_weight_tails(model)
        same_tails = all(old.pop(name) == tail_digest for name in old.keys() & {"start_weights", "weights"})
        if same_tails and "model" in old and os.path.realpath(old["model"]) == os.path.realpath(model):
            old["model"] = new["model"]
        if isinstance(old.get("data"), dict):  # data sets were stored by name
            old["data"] = list(old["data"].values())
    if version == 2 and model:  # any subset of the optional files may have been cached at the time
        (config_hash, *optional), weight_hashes = hashes
        subsets = (compress(optional, mask) for mask in product((True, False), repeat=len(optional)))
        if any(files.compute_digest([config_hash, *subset, *weight_hashes]) == old.get("model") for subset in subsets):
            old["model"] = new["model"]
    return old


def hash_weight_tails(model: str) -> str:
    tails = []
    for path in sorted(Path(model).glob("*.safetensors")) if model else []:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**16))
            tails.append(file.read().hex())
    return files.compute_digest(tails)


def find_continued_adapters(cfg: Config, record: Record) -> Path | None:
    """A LoRA run of format 2 that started from a LoRA export trained that export's adapters further."""
    path = Path(cfg.model) / MERGED_ADAPTERS
    return path if cfg.lora_rank and began_before_format_3(record) and path.exists() else None


def read_adapter_base(path: Path) -> str:
    with safe_open(path, "pt") as file:
        return file.metadata()["base"]


def unmerge_adapters(path: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Subtract those adapters from the export's `weights`, since the run's checkpoint includes them. Return them."""
    adapters = load_file(path)
    for key in weights:
        if (a := adapters.get(key.removesuffix("weight") + "A")) is not None:
            weights[key] = weights[key] - lora.ALPHA / len(a) * adapters[key.removesuffix("weight") + "B"] @ a
    return adapters
