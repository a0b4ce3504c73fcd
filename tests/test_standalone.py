"""examples/standalone.py, with only the lessons and the grader importable."""

import os
import re
import shutil
import subprocess
import sys

from conftest import ROOT

# Remove the checkout from sys.path, or an editable install would supply modules that the copy lacks.
ISOLATED_SCRIPT = """
import runpy, sys
from pathlib import Path
sys.argv = ["examples/standalone.py", sys.argv[1]]
sys.path[:] = [directory for directory in sys.path if not Path(directory, "grpo.py").exists()]
runpy.run_path(sys.argv[0], run_name="__main__")
import corewarding_i, corewarding_iii, rephrase, scoring
modules = [m for name, m in sys.modules.items() if name.startswith("plumbing") or Path(name + ".py").exists()]
assert len(modules) > 12 and all(Path(m.__file__).resolve().is_relative_to(Path.cwd()) for m in modules), modules
"""


def test_standalone_example_needs_only_lessons_and_grader(boxed_answer_model, tmp_path):
    for path in [
        *ROOT.glob("*.py"),
        *ROOT.glob("plumbing/grader/*.py"),
        ROOT / "plumbing/__init__.py",
        ROOT / "examples/standalone.py",
    ]:
        (tmp_path / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to(ROOT))
    model = shutil.copytree(boxed_answer_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("<s>00+07=")  # the toy vocabulary cannot encode the prompts
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", ISOLATED_SCRIPT, model], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    steps = re.findall(r"^step (\d+) reward ([\d.]+) grad_norm ([\d.]+)$", result.stdout, re.MULTILINE)
    assert [int(step) for step, _, _ in steps] == list(range(1, 9))
    assert any(0 < float(reward) < 1 and float(norm) > 0 for _, reward, norm in steps)
