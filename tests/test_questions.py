"""Building questions and gold answers from rows. The rows are model-written, in the schemas of published files."""

import io
import json
import re

import pytest
from conftest import PAIRS, ROOT, run_main, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from plumbing import data
from plumbing.console import print_rank_zero
from plumbing.data import gold, tables
from plumbing.errors import InputError
from plumbing.flags import SYSTEM, Config
from plumbing.storage import files


@pytest.fixture
def load_questions(tmp_path):
    def write_and_load(content, name="a.csv", **flags):
        if isinstance(content, str):
            (tmp_path / name).write_text(content, encoding="utf-8")
            return data.load_questions(str(tmp_path / name), Config(**flags))
        return data.load_questions(
            write_jsonl(tmp_path / "a.jsonl", content if isinstance(content, list) else [content]), Config(**flags)
        )

    return write_and_load


def get_contents_and_golds(questions):
    return [(q.content, q.gold) for q in questions]


def build_messages(**messages):
    return [{"role": role.rstrip("_"), "content": text} for role, text in messages.items()]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "How many?", "context": "I have 2."},
        {"Body": "I have 2.", "Question": "How many?"},
        {"passage": "I have 2.", "question": "How many?"},
        {"instruction": "I have 2.", "input": "How many?"},
        {"instruction": "I have 2.\n\nHow many?", "input": ""},
        {"context": "I have 2.", "question": "I have 2.\n\nHow many?"},
    ],
)
def test_context_precedes_question(load_questions, row):
    assert get_contents_and_golds(load_questions(row)) == [("I have 2.\n\nHow many?", None)]


@pytest.mark.parametrize(
    "row",
    [
        {"A": 4, "B": 6, "C": 7, "D": "", "answer": "C"},
        {"option_a": 4, "option_b": 6, "option_c": 7, "answer": "(c)"},
        {"option1": 4, "option2": 6, "option3": 7, "answer": 3},
        {"choices": [4, 6, 7], "answer": 2},
        {"choices": [4, 6, 7], "answer": 3},
        {"options": "['4' '6' '7']", "answer": "7"},
        {"options": ["A)4", "B)6", "C)7"], "answer": "C) 7"},
        {"options": [{"key": a, "value": b} for a, b in zip("ABC", "467", strict=True)], "answer": "7"},
        {"options": {"A": 4, "B": 6, "C": 7}, "answer": "C"},
        {"choices": {"text": [4, 6, 7], "label": [1, 2, 3]}, "answerKey": 3},
        {"choices": [{"label": a, "text": b} for a, b in zip("ABC", "467", strict=True)], "answerKey": "C"},
        {"question": "Prime?\n\nA. 4\nB. 6\nC. 7", "options": [4, 6, 7], "answer": "C"},
    ],
)
def test_options_are_lettered_and_the_gold_is_a_letter(load_questions, row):
    assert get_contents_and_golds(load_questions({"question": "Prime?"} | row)) == [("Prime?\n\nA. 4\nB. 6\nC. 7", "C")]


def test_other_rows_disambiguate_index_from_option_text(load_questions):
    rows = [{"question": "a", "choices": [1, 2, 9], "answer": 1}, {"question": "b", "choices": [5, 6], "answer": 0}]
    assert [q.gold for q in load_questions(rows)] == ["B", "A"]
    with pytest.raises(InputError, match="texts or their indices"):
        load_questions({"question": "a", "choices": [3, 2, 1], "answer": 1})


def test_question_column_flag_keeps_context_and_options(load_questions):
    row = {"Frage": "a", "context": ["b", "c"], "choices": "[10, 20]", "answer": 1}
    assert get_contents_and_golds(load_questions(row, question_column="Frage")) == [
        ("b\n\nc\n\na\n\nA. 10\nB. 20", "B")
    ]


def test_question_column_takes_precedence_over_original_question(load_questions):
    assert get_contents_and_golds(load_questions({"original_question": "a", "question": "b", "answer": 2})) == [
        ("b", "2")
    ]


def test_option_value_is_not_read_as_an_index(load_questions):
    rows = [{"question": "a", "options": [f"{n + i} cm" for i in range(4)], "answer": n} for n in (2, 12)]
    assert [q.gold for q in load_questions(rows)] == ["A", "A"]


def test_conversations(load_questions):
    conversation = build_messages(system="A zib is 6.", user="Hello.", assistant="Yes?", user_="5 zibs?")
    assert get_contents_and_golds(load_questions({"messages": conversation, "answer": 30})) == [(conversation, "30")]
    assert get_contents_and_golds(load_questions({"prompt": build_messages(system=SYSTEM, user="a")})) == [("a", None)]
    for flags in ({}, {"answer_column": "messages"}):
        assert get_contents_and_golds(
            load_questions({"messages": build_messages(user="3+4?", assistant=r"It is \boxed{7}.")}, **flags)
        ) == [("3+4?", "7")]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['24']", "24"), (["2", "-2"], "2, -2"), ("[1, 2]", "[1, 2]"), (r"['\\frac12']", r"\frac12"),
        ("NA", None), ("<NA>", None), (r"\N", None), ("?", None), ("TBD", None), ("None", None), ("-", None),
        ("9+6=15. The answer is 15.", "15"), ("8*3=24 pens.\nA: 24", None), ("She has 24 pens", None),
        ("It is 24.", None), ("Ask the teacher about this.", None),
        ("proof", None), ("See solution", None), ("3 + 4 = 7. So 7 apples.", None),
        ({"text": ["Rome", "in Rome"]}, "Rome"),
        ("The final answer is $15$. I hope it is correct.", "$15$"), ("The answer is 15, because 3*5=15.", "15"),
        pytest.param("answer: " * 10**5 + "\nab\ncd", None, id="long"),
        ("Na", "Na"), ("New York City", "New York City"), ("3 hours and 20 minutes", "3 hours and 20 minutes"),
        (r"Width \boxed{8} and height \boxed{5}.", "8, 5"), (r"\boxed{8}, so it is \boxed{8}", "8"),
    ],
)  # fmt: skip
def test_gold_parsing(load_questions, cell, expected, capsys):
    rows = [{"question": "a", "answer": answer} for answer in (cell, 1, 2)]
    assert load_questions(rows)[0].gold == expected
    assert ("1 of 3 rows have no gold" in capsys.readouterr().out) == (expected is None)


def test_none_is_a_valid_class_label(load_questions):
    assert [q.gold for q in load_questions("question,answer\na,mild\nb,None\nc,severe\n")] == ["mild", "None", "severe"]


@given(
    st.sampled_from(["None", "?", "It is 24.", "1,000", "['a']", r"\frac{1}{2}"])
    | st.text("ab 12.,", min_size=1).map(str.strip).filter(bool)
)
def test_serialized_gold_round_trips(answer):
    assert gold.parse_gold_column([gold.serialize_gold(answer)]) in ([answer], [None] * (not answer.strip(". ")))


def test_placeholder_rephrasing_is_none(load_questions):
    rows = [{"original": "a", "rewritten": text} for text in ("b", "<new question here>", "...")]
    assert [q.rephrased for q in load_questions(rows)] == ["b", None, None]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "Questions\nquestion\na\nb\n"), ("a.csv", "Topic:,Problems,2024\nquestion,answer\na,\nb,\n"),
     ("a.csv", "Questions,Answers\n\nquestion,answer\na,\nb,\n"), ("a.txt", "a\r\n\r\nb\r\n"),
     ("a.csv", "```csv\nquestion,answer\na,\nb,\nTotal,0\n```\n")],
)  # fmt: skip
def test_titles_blank_lines_and_totals_are_skipped(load_questions, name, text):
    assert get_contents_and_golds(load_questions(text, name)) == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", json.dumps({"prompt": "<|im_start|>user\na<|im_end|>"}), "already in a chat template"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}]\"", "saved as text"),
        ("a.jsonl", r'{"question": "Half?", "answer": "\foo{1}{2}"}', "read as an escape"),
        ("a.csv", 'question,answer\na,"0,5"\nb,1/2\nc,3\n', "decimal comma"),
        ("a.csv", "question,answer\na,(4)\nb,3\n", "negative"),
        ("a.csv", "question,answer\na,4-\nb,3\n", "negative"),
        ("a.json", "[" * 10**6, "nested over 50 deep"),
        ("a.json", '{"question": ' + "[" * 900 + "]" * 900 + "}", "nested over 50 deep"),
        ("a.json", json.dumps({"question": "a" * (10**6 + 1)}), "limit of 1,000,000"),
        ("a.csv", "question\n" + "a" * (10**6 + 1), "limit of 1,000,000"),
    ],
    ids=lambda value: value[:24],
)
def test_input_errors_name_their_cause(load_questions, name, text, message):
    with pytest.raises(InputError, match=message) as error:
        load_questions(text, name)
    assert len(str(error.value)) < 400


def test_corrupted_row_is_dropped_and_long_cell_is_read(load_questions, capsys):
    assert len(load_questions([{"question": "a"}] * 20 + [{"question": "\foo12"}])) == 20
    assert "dropped 1 of 21" in capsys.readouterr().out
    assert len(load_questions("question\n" + "a" * 200_000)[0].text) == 200_000


@pytest.mark.parametrize("script", ["corewarding_ii", "evaluate", "rephrase"])
def test_every_command_prints_first_prompt_and_unused_columns(script, small_run_flags, tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{"Question": "12+5=", "Correct Answer": 17, "Incorrect Answer 1": 9}])
    try:
        run_main(script, *small_run_flags[:2], "--data", source, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl")
    except InputError as error:
        assert script == "rephrase" and "0 of 1 rephrasings" in str(error)
    output = capsys.readouterr().out
    assert (
        re.search(r"\| <s>.*12\+5=", output)
        and "gold answer: 17" in output
        and "not used: Incorrect Answer 1" in output
    )


def test_unencodable_output_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    print_rank_zero("café")
    assert stdout.buffer.getvalue().strip() == rb"caf\xe9"


def test_conversation_round_trips_through_run_files(small_run_flags, tmp_path):
    rows = [
        {"messages": build_messages(user=str(i), assistant="1", user_=row["question"]), "answer": 1}
        for i, row in enumerate(PAIRS)
    ]
    run_main(
        "corewarding_ii", *small_run_flags, "--data", write_jsonl(tmp_path / "a.jsonl", rows), "--out", tmp_path / "run"
    )
    run_main("evaluate", "--model", tmp_path / "run" / "model", "--out", tmp_path / "scores")
    stored_questions = [row["question"] for row in files.read_jsonl(tmp_path / "scores" / "responses.jsonl")]
    assert len(stored_questions) == 22 and all(
        question in [row["messages"] for row in rows] for question in stored_questions
    )


def test_training_uses_the_train_split(small_run_flags, tmp_path, monkeypatch, capsys):
    requested_specs = []
    monkeypatch.setattr(tables, "load_hub_rows", lambda spec: requested_specs.append(spec) or PAIRS)
    run_main("corewarding_ii", *small_run_flags, "--data", "gsm8k", "--val-data", "gsm8k", "--out", tmp_path / "a")
    assert (
        requested_specs == ["openai/gsm8k:main:train", "openai/gsm8k:main:test"]
        and "test set" not in capsys.readouterr().out
    )
    run_main("corewarding_ii", *small_run_flags, "--data", "amc", "--out", tmp_path / "b")
    assert "amc is a test set" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["corewarding_ii", "evaluate", "rephrase"])
def test_shared_error_messages_name_flags_that_every_command_accepts(script, capsys):
    with pytest.raises(SystemExit):
        run_main(script, "--help")
    shared_paths = [
        *ROOT.glob("plumbing/data/*.py"),
        *ROOT.glob("plumbing/models/*.py"),
        ROOT / "plumbing" / "distributed.py",
    ]
    shared_paths += [ROOT / "plumbing" / "storage" / name for name in ("files.py", "identity.py")]
    code = "".join(path.read_text(encoding="utf-8") for path in shared_paths if path.stem not in ("batches", "tasks"))
    suggested_flags = set(re.findall(r"--[a-z][a-z-]+", re.sub(r'(?s)""".*?"""', "", code)))
    suggested_flags -= {"--lora-rank"}  # given only in training, which test_budget.py checks
    assert len(suggested_flags) > 5 and suggested_flags <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("text", "golds", "unused"),
    [
        ("question,a,b,answer\nWhat is 3 + 4?,3,4,7\nWhat is 6 times 1?,6,1,6\n", ["7", "6"], "a, b"),
        ("question,answer1,answer2\nWhat is half of 9?,4.5,9/2\n", [None], "answer1, answer2"),
        ("question,answer1,answer2,answer3\nWhat is half of 8?,4,4.0,four\n", [None], "answer1, answer2, answer3"),
        ("question,a,b\nWhat is 3 + 4?,3,4\n", [None], "a, b"),
        ("question,a,b,c\nWhat is 3+4-5?,3,4,5\n", [None], "a, b, c"),
        ("question,a,b,c\nSolve x^2 - 3x + 2 = 0.,1,-3,2\n", [None], "a, b, c"),
        ("question,a,b,answer\nWhat is max(3; 4)?,3,4,4\nWhat is max(6; 1)?,6,1,6\n", ["4", "6"], "a, b"),
        ("question,op1,op2,answer\nWhat is 7 mod 2?,7,2,1\nWhat is 8 mod 3?,8,3,2\n", ["1", "2"], "op1, op2"),
        ("question,a,b,c,answer\nComplete the analogy.,man,king,woman,queen\n", ["queen"], "a, b, c"),
    ],
)
def test_ambiguous_columns_are_not_options(load_questions, capsys, text, golds, unused):
    stems = [line.split(",")[0] for line in text.splitlines()[1:]]
    assert get_contents_and_golds(load_questions(text)) == list(zip(stems, golds, strict=True))
    assert f"not used: {unused}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("question,a,b,answer\nLarger: 3 or 4?,3,4,B\n", ("Larger: 3 or 4?\n\nA. 3\nB. 4", "B")),
        ("question,answer1,answer2,answer\nPet?,oak,cat,2\n", ("Pet?\n\nA. oak\nB. cat", "B")),
        ("question,answer1,answer2,answer\nPet?,oak,cat,cat\n", ("Pet?\n\nA. oak\nB. cat", "B")),
        ("question,option1,option2\nPet?,oak,cat\n", ("Pet?\n\nA. oak\nB. cat", None)),
        ("question,A,B,C,D\nPrime?,4,6,7,9\n", ("Prime?\n\nA. 4\nB. 6\nC. 7\nD. 9", None)),
        ("question,a,b,c,d,answer\nPrime?,4,6,7,9,\n", ("Prime?\n\nA. 4\nB. 6\nC. 7\nD. 9", None)),
        ("question,A,B,C,D\n2 * 3 - 4?,2,3,4,5\n", ("2 * 3 - 4?\n\nA. 2\nB. 3\nC. 4\nD. 5", None)),
        ("question,A,B,C,answer\nPrime: 4 6 7?,4,6,7,7\n", ("Prime: 4 6 7?\n\nA. 4\nB. 6\nC. 7", "C")),
        ("question,A,B,C,answer\nEven?,4,6,7,A and B\n", ("Even?\n\nA. 4\nB. 6\nC. 7", None)),
        ('question,a,b,options,answer\n3 + 4?,3,4,"[7, 8]",A\n', ("3 + 4?\n\nA. 7\nB. 8", "A")),
    ],
)
def test_multiple_choice_columns_are_options(load_questions, text, expected):
    assert get_contents_and_golds(load_questions(text)) == [expected]


@pytest.mark.parametrize(
    "latex",
    [
        r"The result is \frac{m}{n} in lowest terms. Give m + n.",
        r"\theta \times \text{cm} \triangle \tfrac12 \textbf{a}",
        r"\binom{4}{2} + \beta \right) \rangle \rightarrow \forall",
        r"\alpha + \angle A + \vec{v} + \nabla f",
        r"If $\tan x \neq 0$ and $x \to \tau$, find \(\rho\).",
        r"Let $\frac1x \ne \nu$.",
        r"Find \[\tan x\] and $$\tan y$$ in \textnormal{cm}.",
    ],
)
def test_latex_escapes_are_restored(load_questions, capsys, latex):
    corrupted = re.sub(r"\\[abfnrtv]", lambda match: match[0].encode().decode("unicode_escape"), latex)
    rows = [
        {"question": corrupted, "rephrased": "a", "answer": 1},
        {"question": build_messages(user="b"), "rephrased": build_messages(user=corrupted), "answer": 2},
        {"question": "c", "rephrased": "d", "answer": {"ground_truth": "\boxed{" + corrupted + "}"}},
        {"question": "e", "rephrased": "f", "answer": 3, "notes": corrupted},
    ]
    questions = load_questions(rows)
    assert [questions[0].text, questions[1].rephrased, questions[2].gold] == [latex] * 3
    assert "restored LaTeX backslashes in 3 of 4 rows" in capsys.readouterr().out


def test_latex_is_restored_in_options_and_at_the_start_of_a_gold(load_questions):
    rows = [{"question": "a", "A": "\theta", "B": "\frac12", "answer": "\theta"}]
    assert get_contents_and_golds(load_questions(rows)) == [("a\n\nA. \\theta\nB. \\frac12", "A")]
    [question] = load_questions('question,answer\n"(1\right)",\text{no}\n')
    assert (question.text, question.gold) == (r"(1\right)", r"\text{no}")


@pytest.mark.parametrize(
    "text",
    [
        "name\tangle\tan apple\to\textra\tfraction",
        "def f(x):\n\text = x\n\tfrac = x % 1\n\tan = 2\neq = 3",
        "d) $5\ne) $6\neq. 2 costs $7",
        "Let $f(x) =\ne^x$ and $$\nu = 3\n$$",
        "One\r\ntwo\vare lines\nangle\nu",
        r"$\frac12 \times \neq \\ \theta$",
    ],
)
def test_real_whitespace_is_preserved(load_questions, capsys, text):
    assert load_questions({"question": text})[0].text == text
    assert "restored" not in capsys.readouterr().out
    assert load_questions({"question": text + " \frac12"})[0].text == text + r" \frac12"


def test_drop_repaired_rows_reproduces_the_earlier_releases(load_questions, capsys):
    dropped = [{"question": text} for text in ("a \frac12", "2 \times 2", "a\tfraction", "\beta", "(1\right)")]
    dropped += [{"question": "a", "answer": "\frac12"}, {"question": "a", "rephrased": "b \theta"}]
    kept = [("$x \neq \tan y$", None), ("a \alpha", None), ("a", "\theta"), *[("b", "1")] * 70]
    rows = dropped + [{"question": text, "answer": answer} for text, answer in kept]
    expected = [(text, answer and answer.strip()) for text, answer in kept]
    assert get_contents_and_golds(load_questions(rows, drop_repaired_rows=True)) == expected
    output = capsys.readouterr().out
    assert "dropped 7 of 80" in output and "restored" not in output
    assert len(load_questions(rows)) == 80
