"""rephrase.py, with a sample_scripted rephraser behind the real sampler."""

import pytest
from conftest import PAIRS, read_metrics, run_main, write_jsonl

import rephrase
import sampling
from plumbing import data
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.storage import files
from rollouts import Response


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("<new>Lose 3 of 1200 at -0.50.</new>", "kept"),
        ("<think><new>x</new></think><new>1200, -.5, 3</new>", "kept"),
        ("Lose 3 of 1200 at -0.5.", "did not parse"),
        ("<new> </new>", "did not parse"),
        ("<new>TAKE three from 1,200  at -0.5</new>", "repeated the original"),
        ("<new>3 of 1200</new>", "changed the numbers"),
        ("<new>Four of 1200 at -0.5</new>", "changed the numbers"),
        ("<new>3 of 1200 at 0.5</new>", "changed the numbers"),
        ("<new>3 of 1200 at -0.5 is 1197</new>", "changed the numbers"),
    ],
)
def test_verdicts(output, verdict):
    original = "Take three from 1,200 at -0.5."
    assert rephrase.validate_rephrasing(original, Response([], text=output, stopped=True))[1] == verdict
    assert rephrase.validate_rephrasing(original, Response([], text=output))[1] == "were cut off"


@pytest.fixture
def seen_prompts(monkeypatch):
    """Record the prompts of a mock rephraser, which swaps the operands and is truncated if the first is 00."""
    prompts = []

    def sample_scripted(model, batch, n, cfg):
        groups = sampling.sample(model, batch, n, cfg)
        for row in groups.rows:
            prompts.append(
                text := model.plan.chat.decode(row.prompt).strip(":")
            )  # other words are not in the vocabulary
            row.stopped, row.text = text[:2] != "00", f"<new>add {text[3:5]} to {text[:2]}:</new>"
        return groups

    monkeypatch.setattr(rephrase, "sample", sample_scripted)
    return prompts


@pytest.mark.parametrize("truncated_suffix", [".jsonl", ".log"])
def test_interrupted_run_resumes_and_its_pairs_train(small_run_flags, seen_prompts, tmp_path, truncated_suffix):
    out, append = tmp_path / "pairs.jsonl", files.append_jsonl
    flags = [*small_run_flags[:4], "--max-new-tokens", 4, "--batch-size", 6, "--device", "cpu", "--out", out]

    def append_and_interrupt(path, rows):
        append(path, rows)
        if len(seen_prompts) == 18 and path.suffix == truncated_suffix:
            path.write_bytes(path.read_bytes()[:-9])
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "append_jsonl", append_and_interrupt)
        run_main("rephrase", *flags)
    run_main("rephrase", *flags)
    run_main("rephrase", *flags)
    assert seen_prompts == [row["question"] for row in PAIRS[:18] + PAIRS[12:]]  # no answers, and one batch twice
    kept = [
        (row["question"], row["rephrased_question"], str(row["answer"])) for row in PAIRS if row["question"][:2] != "00"
    ]
    assert 0 < len(kept) < len(PAIRS) and [tuple(pair.values()) for pair in files.read_jsonl(out)] == kept
    with pytest.raises(InputError, match="seed was 0, now 1"):
        run_main("rephrase", *flags, "--seed", 1)
    run_main("corewarding_i", *small_run_flags, "--data", out, "--out", tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3


def test_existing_file_is_not_overwritten(small_run_flags, tmp_path):
    out = write_jsonl(tmp_path / "mine.jsonl", PAIRS)
    with pytest.raises(InputError, match="exists"):
        run_main("rephrase", *small_run_flags[:4], "--max-new-tokens", 4, "--out", out)
    assert files.read_jsonl(tmp_path / "mine.jsonl") == PAIRS


def test_rephrasing_keeps_options_and_history(small_run_flags, seen_prompts, tmp_path):
    messages = [{"role": "system", "content": "Add."}, {"role": "user", "content": "12+34="}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "options": [45, 46], "answer": "B"}])
    run_main(
        "rephrase", *small_run_flags[:2], "--data", source, "--max-new-tokens", 1, "--out", tmp_path / "pairs.jsonl"
    )
    [q] = data.load_questions(str(tmp_path / "pairs.jsonl"), Config())
    assert seen_prompts == ["12+34="] and (q.history, q.rephrased, q.gold) == (
        messages[:1],
        "add 34 to 12:\n\nA. 45\nB. 46",
        "B",
    )


PENS = "Mia has 8 pens and loses 4. How many are left?"
VEHICLES = "A plant made 38 cars and 27 vans. How many vehicles is that?"


@pytest.mark.parametrize(
    ("original", "rephrased", "verdict"),
    [
        (PENS, r"A box holds 8 cups and 4 break. How many are left? The answer is \boxed{4}.", "gave an answer"),
        (PENS, "A box holds 8 cups and 4 break. How many are left? 4", "gave an answer"),
        (PENS, "A box holds 8 cups and 4 break. How many are left? There are four cups left.", "gave an answer"),
        (PENS, "A box holds 8 cups and 4 break. Find how many are left.\n#### 4", "gave an answer"),
        ("Is 91 a prime number?", "Decide whether 91 is prime. Answer: no", "gave an answer"),
        ("Is 91 a prime number?", "Decide whether 91 is prime. **Answer**: no", "gave an answer"),
        ("Is 91 a prime number?", "Is 91 prime? No, it is not.", "gave an answer"),
        (VEHICLES, "A factory produced 38 cars and 27 vans.", "asked nothing"),
        (VEHICLES, "Workers count 38 cars and 27 vans, which is a lot.", "asked nothing"),
        ("Compute $38 + 27$.", "A factory produced 38 cars and 27 vans.", "asked nothing"),
        (VEHICLES, "A shop sold 38 hats and 27 caps. Find the total.", "kept"),
        (VEHICLES, "Given 38 hats and 27 caps, determine the total.", "kept"),
        (VEHICLES, "With 38 hats and 27 caps, the total is ____.", "kept"),
        (VEHICLES, "How many are 38 hats and 27 caps? Give your answer as an integer.", "kept"),
        (VEHICLES, "How many items did a shop sell? It sold 38 hats and 27 caps.", "kept"),
        (r"Find $x$ if $\boxed{x} = 2x - 4$.", r"Which $x$ has $\boxed{x} = 2x - 4$?", "kept"),
        ("Factor $x^2 - 1$.", "Completely factor the polynomial $x^2 - 1$.", "kept"),
        ("What is $x$ if $2x = 4$?", r"Let \begin{align} 2x = 4. \end{align} Find $x$.", "kept"),
        ("Berechne 38 + 27.", "Addiere 27 zu 38.", "kept"),
    ],
)
def test_rephrasing_asks_a_question_and_adds_no_answer(original, rephrased, verdict):
    response = Response([], text=f"<new>{rephrased}</new>", stopped=True)
    assert rephrase.validate_rephrasing(original, response) == (rephrased, verdict)
