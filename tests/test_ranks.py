"""End-to-end runs on two ranks under torchrun. test_update.py compares their gradients."""

from conftest import (
    METHODS,
    PAIRS,
    are_weights_equal,
    load_final_weights,
    load_hf_model,
    read_metrics,
    run_main,
    run_subprocess,
)
from test_resume import assert_same_run, interrupt_at_step

from plumbing.storage import files


def test_two_rank_training_and_resume(small_run_flags, tmp_path):
    interrupt_at_step(2, ["corewarding_ii", *small_run_flags], tmp_path / "one-to-two")
    result = run_subprocess("tests/two_rank_jobs.py", tmp_path, *small_run_flags, ranks=2, check=False)
    assert result.returncode and "ZeroDivisionError" in result.stderr, result.stderr  # the last job fails on one rank

    run_main("corewarding_ii", *small_run_flags, "--out", tmp_path / "two-to-one")
    for name in [*METHODS, "idle", "idle-entropy", "adapters", "one-to-two", "two-to-one"]:
        log = read_metrics(tmp_path / name)
        assert [row["step"] for row in log] == [0, 1, 2, 3] and log[-1]["grad_norm"] > 0 and log[-1]["kl"] > 1e-6, name
        model = load_hf_model(tmp_path / name / "model")
        assert model.lm_head.weight is model.model.embed_tokens.weight
    step = read_metrics(tmp_path / "iii")[1]
    assert step["sampled_tokens"] == round(step["response_length"] * 2 * 5 * 4)  # both views of all five questions
    assert_same_run(tmp_path / "resumed", tmp_path / "ii")
    assert_same_run(tmp_path / "adapters-resumed", tmp_path / "adapters")

    # A single process loads the two-rank checkpoint, and exports the same model.
    sharded = load_final_weights(tmp_path / "i")
    (tmp_path / "i" / "model").rename(tmp_path / "sharded")
    run_main("corewarding_i", *small_run_flags, "--out", tmp_path / "i")
    assert are_weights_equal(load_final_weights(tmp_path / "i"), sharded)

    [scores] = files.read_json(tmp_path / "scores" / "scores.json")["scores"].values()
    assert scores["avg@8"] == read_metrics(tmp_path / "ii")[-1]["val_accuracy"]
    batches = files.read_jsonl(tmp_path / "pairs.jsonl.log")[1:]
    assert [output["question"] for batch in batches for output in batch["outputs"]] == [
        row["question"] for row in PAIRS
    ]
