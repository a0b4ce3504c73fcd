"""A model's files, in a directory or on the Hub: their digest, and the copies of them that an export gets."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from plumbing.errors import InputError
from plumbing.progress import Progress
from plumbing.storage import files

# In the order in which transformers looks for them.
WEIGHT_FILES = [
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
]  # fmt: skip
CONFIG_FILES = [
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
]  # fmt: skip


def find_file(model: str, name: str) -> Path | None:
    path = cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(path) if path else None


def find_weight_files(model: str) -> list[Path]:
    first = next(filter(None, (find_file(model, name) for name in WEIGHT_FILES)), None)
    if first and first.suffix == ".json":
        paths = [find_file(model, name) for name in sorted(set(files.read_json(first)["weight_map"].values()))]
    else:
        paths = [first]
    if not all(paths):
        raise FileNotFoundError("a weights file is missing")
    return list(filter(None, paths))


def map_tensors(model: str) -> dict[str, Tensor]:
    """Every tensor in the weight files, memory-mapped, under the name that it has there."""
    tensors: dict[str, Tensor] = {}
    for path in find_weight_files(model):
        tensors |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", mmap=True)
    return tensors


class ModelFiles:
    """Read at the start of a run, since the start model's directory may be changed or deleted before the export."""

    def __init__(self, model: str):
        self.name = str(Path(model).resolve()) if Path(model).exists() else model
        try:
            paths = {name: path for name in CONFIG_FILES if (path := find_file(model, name))}
            self.config_files = {name: path.read_bytes() for name, path in paths.items()}
            with Progress("Fetching and reading the weights"), ThreadPoolExecutor() as pool:
                self.config_hashes = list(pool.map(files.hash_file, paths.values()))
                self.weight_hashes = list(pool.map(files.hash_file, weight_files := find_weight_files(model)))
            self.weight_bytes = sum(path.stat().st_size for path in weight_files)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"cannot read the weights of {model}; fetch or save them again ({error})") from None
        # Only config.json: the other files are optional, and an offline cache may lack some. The tokenizer and the
        # template count through the prompts' tokens.
        self.digest = files.compute_digest([self.config_hashes[0], *self.weight_hashes])

    def write_configs(self, directory: Path, dtype: torch.dtype, tied: bool, stop_tokens: set[int]) -> None:
        """Copy the start model's own files, so that the export opens wherever the start model did.

        transformers would write them in its newest layout, which its earlier versions misread.
        """
        for name, content in self.config_files.items():
            (directory / name).write_bytes(content)

        config, dtype_name = json.loads(self.config_files["config.json"]), str(dtype).removeprefix("torch.")
        config.pop("auto_map", None)  # it names code that was neither run nor copied
        if not config.keys() & {"dtype", "torch_dtype"}:
            config["torch_dtype"] = dtype_name
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype_name)
            if not tied and (part is config or "tie_word_embeddings" in part):
                part["tie_word_embeddings"] = False
        files.write_json(directory / "config.json", config)

        generation = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
        generation = json.loads(self.config_files.get("generation_config.json", json.dumps(generation)))
        generation.pop("max_new_tokens", None)  # it would override the length limits of evaluation tools
        declared = generation.get("eos_token_id")
        declared = declared if isinstance(declared, list) else [declared]
        # The declared tokens stay first, since generate pads with the first.
        generation["eos_token_id"] = sorted(stop_tokens, key=lambda token: (token not in declared, token))
        files.write_json(directory / "generation_config.json", generation)
