"""The seven training methods: their label sources and their metrics."""

import importlib
import json

import pytest
import torch
from conftest import (
    METHODS,
    PAIRS,
    are_weights_equal,
    load_final_weights,
    load_hf_model,
    read_metrics,
    run_main,
    write_jsonl,
)

import grpo
import sampling
from plumbing import toy
from plumbing.data import Question, tasks
from plumbing.models import loading
from plumbing.storage import files
from plumbing.training.metrics import compute_step_metrics
from rollouts import Groups, Response


@pytest.mark.parametrize("method", METHODS)
def test_seed_reproducibility_and_label_independence(method, small_run_flags, boxed_answer_model, tmp_path):
    shifted_answers = write_jsonl(
        tmp_path / "scrambled.jsonl", [row | {"answer": (row["answer"] + 1) % 4} for row in PAIRS]
    )
    run_main(*METHODS[method], *small_run_flags, "--out", tmp_path / "a")
    run_main(*METHODS[method], *small_run_flags, "--out", tmp_path / "b", "--data", shifted_answers)
    assert are_weights_equal(load_final_weights(tmp_path / "a"), load_final_weights(tmp_path / "b")) == (
        method != "gold"
    )
    trained = load_hf_model(tmp_path / "a" / "model")
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert (trained.lm_head.weight - load_hf_model(boxed_answer_model).lm_head.weight).abs().max() > 1e-3
    assert [(row["step"], "val_accuracy" in row) for row in read_metrics(tmp_path / "a")] == [
        (0, True),
        (1, False),
        (2, False),
        (3, True),
    ]


def test_unlabelled_runs_differ_by_seed(small_run_flags, tmp_path):
    data = write_jsonl(tmp_path / "bare.jsonl", [{"question": row["question"]} for row in PAIRS])
    for seed in "01":
        run_main("corewarding_ii", *small_run_flags, "--data", data, "--seed", seed, "--out", tmp_path / seed)
    assert not are_weights_equal(load_final_weights(tmp_path / "0"), load_final_weights(tmp_path / "1"))
    assert not [name for row in read_metrics(tmp_path / "0") for name in row if "accuracy" in name]


@pytest.mark.parametrize(("method", "labels"), [("i", "21"), ("ii", "3"), ("iii", "43")])
def test_pseudo_label_source_per_view(method, labels, small_run_flags, tmp_path, monkeypatch):
    """The policy answers 1 to an original and 2 to a paraphrase; the teacher answers 3 and 4."""
    script, recorded_calls = importlib.import_module(f"corewarding_{method}"), []

    def sample_scripted(model, prompts, n, cfg, only=None):
        groups = sampling.sample(model, prompts, n, cfg, only)
        for response in groups.rows:
            response.answer = str(1 + (toy.WORDS.index("add ") in response.prompt) + 2 * (model.role == "teacher"))
        return groups

    match_reward = script.match_reward
    monkeypatch.setattr(script, "sample", sample_scripted)
    monkeypatch.setattr(
        script, "match_reward", lambda *arguments: recorded_calls.append(arguments) or match_reward(*arguments)
    )
    run_main(script.__name__, *small_run_flags, "--steps", 1, "--out", tmp_path)
    assert recorded_calls == [
        (
            [[answer] * 4 for answer in "12"[: len(labels)] for _ in range(5)],
            [label for label in labels for _ in range(5)],
        )
    ]


@pytest.mark.parametrize("name", ["corewarding_ii", "corewarding_iii"])
def test_teacher_skipping_preserves_weights(name, small_run_flags, tmp_path, monkeypatch):
    """The mock samples the same responses regardless of `only`, so both runs have the same labels."""
    script = importlib.import_module(name)

    def sample(model, prompts, n, cfg, only=None):
        groups = sampling.sample(model, prompts, n, cfg)
        for group in groups[::3] if model.role == "policy" else []:
            for response in group:
                response.answer = group[0].answer
        return Groups(group if only is None or only[i] else [] for i, group in enumerate(groups))

    monkeypatch.setattr(script, "sample", sample)
    run_main(name, *small_run_flags, "--out", tmp_path / "some")
    monkeypatch.setattr(script, "needs_label", lambda y, k: [True] * len(y))
    run_main(name, *small_run_flags, "--out", tmp_path / "all")
    assert are_weights_equal(load_final_weights(tmp_path / "some"), load_final_weights(tmp_path / "all"))
    (_, first, *partial_rows), (_, same, *full_rows) = read_metrics(tmp_path / "some"), read_metrics(tmp_path / "all")
    assert first == same and first["label_accuracy"] is not None
    for row, full_row in zip(partial_rows, full_rows, strict=True):
        assert 0 < row["teacher_tokens"] < full_row["teacher_tokens"] and row["grad_norm"] == full_row["grad_norm"] > 0
        assert row["reward"] is None and row["label_accuracy"] is None and full_row["reward"] is not None


def test_zero_kl_weight_builds_no_reference(small_run_flags, tmp_path, monkeypatch):
    built_roles, build_model = [], loading.build_model
    monkeypatch.setattr(
        loading, "build_model", lambda plan, name, *args: built_roles.append(name) or build_model(plan, name, *args)
    )
    run_main("grpo", *small_run_flags, "--reward", "majority", "--kl-weight", 0, "--out", tmp_path)
    assert (
        built_roles == ["policy"]
        and read_metrics(tmp_path)[-1]["kl"] is None
        and read_metrics(tmp_path)[-1]["grad_norm"] > 0
    )


@pytest.mark.parametrize("script", ["corewarding_ii", "corewarding_iii"])
def test_ema_teacher_is_kl_reference(script, small_run_flags, tmp_path):
    for alpha in "01":
        run_main(script, *small_run_flags, "--alpha-start", alpha, "--alpha-end", alpha, "--out", tmp_path / alpha)
    assert abs(read_metrics(tmp_path / "0")[-1]["kl"]) < 1e-6 and read_metrics(tmp_path / "1")[-1]["kl"] > 1e-4


@pytest.mark.parametrize("script", ["corewarding_ii", "corewarding_iii"])
def test_teacher_schedule_and_vote_count(script, small_run_flags, tmp_path, monkeypatch):
    module, events = importlib.import_module(script), []
    monkeypatch.setattr(
        module, "ema_update", lambda teacher, policy, alpha: events.append((teacher.role, policy.role, alpha))
    )
    monkeypatch.setattr(
        module, "sample", lambda m, x, n, cfg, **_: events.append((m.role, n)) or sampling.sample(m, x, n, cfg)
    )
    run_main(
        script,
        *small_run_flags,
        "--steps",
        2,
        "--alpha-start",
        0,
        "--alpha-end",
        1,
        "--teacher-votes",
        3,
        "--out",
        tmp_path,
    )
    steps = [[("policy", 4), ("teacher", "policy", pytest.approx(alpha)), ("teacher", 3)] for alpha in (0.5, 1)]
    assert events == steps[0] + steps[1]


@pytest.mark.parametrize(("method", "views"), [("majority", 1), ("i", 2), ("ii", 1), ("iii", 2)])
def test_update_receives_advantages_and_sums_views(method, views, small_run_flags, tmp_path, monkeypatch):
    totals, loss_weights = [], grpo.loss_weights

    def record_loss_weights(lengths, loss_mean):
        totals.append((loss_weights(lengths, loss_mean) * lengths).sum().item())
        return loss_weights(lengths, loss_mean)

    monkeypatch.setattr(grpo, "loss_weights", record_loss_weights)
    script, arguments = importlib.import_module(METHODS[method][0]), []
    monkeypatch.setattr(
        script,
        "grpo_update",
        lambda *args, original=script.grpo_update, **views: arguments.append(args[2]) or original(*args, **views),
    )
    run_main(*METHODS[method], *small_run_flags, "--steps", 1, "--out", tmp_path)
    assert totals == pytest.approx([views])
    assert arguments[0].sum(1).abs().max() < 1e-5 < arguments[0].max()  # advantages, and not the rewards themselves


@pytest.mark.parametrize("method", ["gold", "majority", "i", "ii", "iii"])
def test_accuracy_improves_with_correct_majority(method, small_run_flags, boxed_answer_model, tmp_path):
    """The initial model answers 1 with probability about 0.5, and every gold answer is 1."""
    start, tokenizer = load_hf_model(boxed_answer_model), toy.make_tokenizer()
    optimizer = torch.optim.Adam(start.parameters(), 3e-3)
    for column in ["question", "rephrased_question"] * 20:
        texts = [f"<s>{row[column]}\\boxed{{{digit}}}</s>" for row in PAIRS for digit in "111023"]
        ids = torch.tensor(tokenizer(texts).input_ids)
        start(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    start.save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    rows = write_jsonl(tmp_path / "ones.jsonl", [row | {"answer": 1} for row in PAIRS])
    flags = ["--model", tmp_path / "start", "--data", rows, "--val-data", rows, "--steps", 15, "--group-size", 8]
    run_main(*METHODS[method], *small_run_flags, *flags, "--lr", 3e-3, "--out", tmp_path / "run")
    first, *_, last = read_metrics(tmp_path / "run")
    assert first["val_accuracy"] < 0.7 and last["val_accuracy"] > first["val_accuracy"] + 0.2


@pytest.mark.parametrize(("reward", "sign"), [("entropy", -1), ("certainty", 1)])
def test_confidence_reward_sign(reward, sign, small_run_flags, tmp_path):
    run_main("grpo", "--reward", reward, *small_run_flags, "--steps", 1, "--out", tmp_path)
    assert sign * read_metrics(tmp_path)[1]["reward"] > 0


def test_rephrased_only_flag(small_run_flags, tmp_path):
    run_main("grpo", "--reward", "majority", *small_run_flags, "--rephrased-only", "--out", tmp_path)
    assert [row["question"][:3] for row in files.read_jsonl(tmp_path / "samples.jsonl")] == ["add"] * 3


def test_step_metrics_of_collapsed_policy():
    y = Groups(
        [Response([1], [5, 6], stopped=a is not None, answer=a) for a in group] for group in (["1", "1.0"], ["1", None])
    )
    actual = compute_step_metrics(
        y, ["1", "1.0"], torch.tensor([[1.0, 1], [1, 0]]), [Question("a", gold="1"), Question("b", gold="2")]
    )
    assert actual == {
        "sampled_tokens": 8,
        "reward": 0.75,
        "no_spread": 0.5,
        "response_length": 2,
        "truncated": 0.25,
        "unanswered": 0.25,
        "vote_agreement": 0.75,
        "accuracy": 0.5,
        "label_accuracy": 0.5,
        "label_coverage": 1,
        "commonest_label": 1,
        "answer_diversity": 0.25,
    }


def test_warning_when_no_answer_is_boxed(small_run_flags, random_model, tmp_path, capsys):
    run_main(
        "corewarding_ii",
        *small_run_flags,
        "--model",
        random_model,
        "--max-new-tokens",
        2,
        "--steps",
        1,
        "--out",
        tmp_path,
    )
    assert "Try --worked-examples" in capsys.readouterr().out and read_metrics(tmp_path)[1]["no_spread"] == 1


def test_tensorboard_matches_metrics_log(small_run_flags, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_main("corewarding_ii", *small_run_flags, "--tensorboard", "--out", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in events] == pytest.approx([row["reward"] for row in read_metrics(tmp_path)[1:]])


@pytest.mark.parametrize("task", [tasks.generate_sums, tasks.generate_word_problems])
def test_builtin_splits_are_disjoint(task):
    training, validation = ({text for q in split for text in (q.text, q.rephrased)} for split in task())
    assert len(validation) >= 256 and not training & validation


@pytest.mark.parametrize(
    ("flags", "preset", "data", "beta"),
    [
        ([], "toy", "", 0.001),
        (["--model", "m"], "laptop", "", 0.005),
        (["--model", "m", "--data", "d"], "paper", "d", 0.005),
        (["--model", "m", "--preset", "paper", "--kl-weight", "0"], "paper", "math-pairs", 0),
    ],
)
def test_preset_selection(flags, preset, data, beta, monkeypatch):
    from plumbing.flags import training_flags

    monkeypatch.setattr("sys.argv", ["script", *flags])
    cfg = training_flags("i", "", pairs=True)
    assert (cfg.preset, cfg.data, cfg.kl_weight) == (preset, data, beta)


def test_default_directory_is_unique_per_run(small_run_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_main("corewarding_ii", *small_run_flags)
    run_main("corewarding_ii", *small_run_flags, "--eval-every", 1)  # a finished run is not reused
    run_main("corewarding_ii", *small_run_flags, "--lr", "1e-4")
    monkeypatch.setattr("plumbing.storage.provenance.hash_source", lambda path: "edited")
    run_main("corewarding_ii", *small_run_flags)
    assert sorted(json.loads(path.read_text())["lr"] for path in tmp_path.glob("runs/ii-*/config.json")) == [
        1e-4,
        1e-3,
        1e-3,
        1e-3,
    ]
