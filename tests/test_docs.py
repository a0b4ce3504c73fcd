"""The docs' snippets match the source, and their example scripts run."""

import ast
import doctest
import re
import runpy
import sys
import textwrap

import pytest
import torch
from conftest import ROOT, read_metrics, run_main

import corewarding_ii
import grpo
import rewards
from plumbing.flags import Config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/guided-read.md"])
def test_snippets_match_source(page):
    code = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("*.py"))
    assert read_code_blocks(page, "python")
    for snippet in read_code_blocks(page, "python"):
        assert any(textwrap.indent(snippet, " " * n) in code for n in (0, 4, 8, 12)), snippet


def test_guided_read_doctest():
    session = doctest.DocTestParser().get_doctest(
        "\n".join(read_code_blocks("docs/guided-read.md", "pycon")), {}, "", "", 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(session)
    assert attempted > 5 and not failed


def test_formulas_are_self_contained():
    logp, logits = torch.tensor([-1.0, -2.0]), torch.tensor([[1.0, 2.0], [0.0, 3.0]])
    cases = {
        grpo: {
            "group_advantages": [logits],
            "kl_estimate": [logp, 2 * logp],
            "grpo_loss": [logp, logp, 2 * logp, logp, 0.1, 0.2],
        },
        rewards: {"negative_entropy": [logits], "self_certainty": [logits]},
        corewarding_ii: {"ema_weight": [1, 3, 0.9, 0.99]},
    }
    for module, calls in cases.items():
        tree, namespace = ast.parse((ROOT / f"{module.__name__}.py").read_text(encoding="utf-8")), {}
        functions = [ast.unparse(node) for node in tree.body if getattr(node, "name", "") in calls]
        exec("\n".join(["import math, torch", "from torch import Tensor", *functions]), namespace)
        for name, arguments in calls.items():
            torch.testing.assert_close(namespace[name](*arguments), getattr(module, name)(*arguments))


def test_recipe_script_runs(small_run_flags, tmp_path, monkeypatch):
    [script] = read_code_blocks("docs/recipes.md", "python")
    monkeypatch.setitem(sys.modules, "brief", type("Script", (), {"main": lambda: exec(script, {})}))
    run_main("brief", *small_run_flags, "--token-cost", 0.5, "--out", tmp_path)
    row = read_metrics(tmp_path)[1]
    assert row["reward"] == pytest.approx(row["matches"] - 0.5 * row["response_length"])


def test_exercise_solutions_run(small_run_flags, tmp_path, monkeypatch):
    [script, _], [diff] = read_code_blocks("docs/exercises.md", "python"), read_code_blocks("docs/exercises.md", "diff")
    assert diff.splitlines()[0][1:] in (ROOT / "corewarding_ii.py").read_text(encoding="utf-8")
    (tmp_path / "soft.py").write_text(script, encoding="utf-8")
    monkeypatch.setitem(
        sys.modules, "soft", type("Script", (), {"main": lambda: runpy.run_path(str(tmp_path / "soft.py"))})
    )
    run_main("soft", *small_run_flags, "--out", tmp_path / "run")
    assert script.count("\n") < 50 and 0 < read_metrics(tmp_path / "run")[-1]["reward"] < 1


def test_both_peers_train_and_export(small_run_flags, tmp_path, monkeypatch):
    _, script = read_code_blocks("docs/exercises.md", "python")
    monkeypatch.setitem(sys.modules, "peers", type("Script", (), {"main": lambda: exec(script, {"__doc__": ""})}))
    run_main("peers", *small_run_flags, "--out", tmp_path / "pair")
    for seed in "01":
        assert read_metrics(tmp_path / "pair" / seed)[-1]["teacher_tokens"] > 0
        assert (tmp_path / "pair" / seed / "model").is_dir()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_training_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"(?s)```.*?```", "", text)
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", prose) if not (page.parent / link).exists()] == []
    commands = " ".join(re.findall(r"(?:corewarding_i+|grpo)\.py( .*?)(?:`|$)", text, re.MULTILINE))
    assert [flag for flag in re.findall(r" --([a-z-]+)", commands) if not hasattr(Config, flag.replace("-", "_"))] == []
