"""The program that is running: digests of its source files, and the flags that it takes besides ours."""

import os
import re
import shlex
import sys
import sysconfig
import uuid
from pathlib import Path

from plumbing.flags import Config
from plumbing.storage import files

ROOT = Path(__file__).resolve().parents[2]
LESSONS = """rollouts engine stock fsdp lora sampling rewards grpo scoring corewarding_i corewarding_ii corewarding_iii
    rephrase evaluate corewarding_evaluate"""
LIBRARIES = ("torch", "transformers", "datasets")  # excluded even where they are installed from a checkout
LAUNCH_VARIABLES = ("_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")  # these may change on resuming
PYTHON_DIRECTORIES = (os.path.dirname(os.__file__), sysconfig.get_path("scripts") + os.sep)
UNKNOWN_SOURCE = "code that is in no file"
PROCESS_ID = uuid.uuid4().hex[:10]


def is_project_file(name: str) -> bool:
    return name.startswith("plumbing/") or name.removesuffix(".py") in LESSONS.split()


def get_project_name(path: Path) -> str | None:
    """The path relative to this project's root, if the file is one of ours."""
    name = str(path).removeprefix(f"{ROOT}{os.sep}").replace(os.sep, "/")
    return name if is_project_file(name) else None


def is_installed(path: Path) -> bool:
    return str(path).startswith(PYTHON_DIRECTORIES) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def find_main_script() -> Path | None:
    """The file that was started. A notebook, a REPL or a test runner has none that contains its code."""
    path = Path(vars(sys.modules["__main__"]).get("__file__") or "").absolute()
    is_launcher = is_installed(path) and not get_project_name(path) and not path.name.startswith("corewarding-")
    return path if path.is_file() and not is_launcher and not hasattr(sys, "ps1") else None


def find_user_script() -> str:
    """The path of the file that was started, unless it is one of ours."""
    path = find_main_script()
    return "" if not path or get_project_name(path) or is_installed(path) else str(path)


def hash_source(path: Path) -> str:
    """A digest of the file's bytes and, for a user's file, of the environment variables that it quotes."""
    quoted = [] if get_project_name(path) else re.findall(rb"""(?<=['"])\w+(?=['"])""", path.read_bytes())
    variables = set(map(bytes.decode, quoted)).intersection(os.environ).difference(LAUNCH_VARIABLES)
    return files.compute_digest([files.hash_file(path), {name: os.environ[name] for name in variables}])


def hash_program() -> dict[str, str]:
    """A digest of the main script, of every loaded module that is not an installed library, and of all plumbing."""
    main = find_main_script()
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in LIBRARIES]
    loaded = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    paths = {Path(name).absolute() for name in loaded if isinstance(name, str) and name.endswith(".py")}
    digests = {
        get_project_name(path) or os.path.relpath(path, main.parent if main else ROOT): hash_source(path)
        for path in paths.union(ROOT.glob("plumbing/**/*.py"))
        if (get_project_name(path) or not is_installed(path)) and path.is_file()
    }
    # Unknown code never counts as unchanged.
    return dict(sorted(digests.items())) | ({} if main else {UNKNOWN_SOURCE: uuid.uuid4().hex[:10]})


def collect_script_flags(cfg: Config) -> list[str]:
    """The arguments that a script removed before our parser saw them, and the attributes that it added to `cfg`."""
    words = sys.orig_argv  # a script may have edited sys.argv
    starts = (i + 1 for i in range(1, len(words)) if words[i][:1] != "-" and words[i - 1] not in ("-X", "-W"))
    typed = words[next(starts, len(words)) :] if find_main_script() else []
    given, parsed = (re.split(r" (?=--)", shlex.join(line)) for line in (typed, cfg.argv))  # flags with their values
    added = [f"{name}={value!r}" for name, value in vars(cfg).items() if name not in Config.__dataclass_fields__]
    removed = [flag for flag in given if flag and flag not in parsed]
    return removed + [re.sub(r" at 0x\w+", "", setting) for setting in added]  # an address differs in every process
