"""File formats, hub schemas, the validation split and prompt tokenization."""

import json

import pandas as pd
import pytest
import transformers
from conftest import save_model
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing

from plumbing import data, toy
from plumbing.data import Question, tables, tasks
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models import plans

EXPECTED = [("Café, 1+1?", "025"), ("Two\nlines", "1.10"), ("NA", None)]
CSV = 'question,answer\n"Café, 1+1?",025\n"Two\nlines",1.10\nNA,\n'
JSON_OBJECTS = [
    '{"question": "Café, 1+1?", "answer": "025"}',
    r'{"question": "Two\nlines", "answer": 1.10}',
    '{"question": "NA", "answer": null}',
]


def load_texts_and_golds(path, text=None, **flags):
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(q.text, q.gold) for q in data.load_questions(str(path), Config(**flags))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("question,answer", '"question", "answer"')),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "My sums, week 1,\n,\n\n" + CSV.replace("NA,", ",\n\nNA") + ",\n"),
        ("a.csv", 'sep=;\n Problem ;Final Answer;\nCafé, 1+1?;025;\n"Two\nlines";1.10;\nNA;;\n'),
        ("a.tsv", 'ID\tQUESTION\tTarget\n1\tCafé, 1+1?\t025\n2\t"Two\nlines"\t1.10\n3\tNA\t\n'),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(JSON_OBJECTS)),
        ("a.json", "[\n" + ",\n".join(JSON_OBJECTS) + "]"),
        ("a.json", '{"version": 1, "data": [' + ",".join(JSON_OBJECTS) + "]}"),
    ],
)
def test_file_format_variants_load_identically(tmp_path, name, text):
    assert load_texts_and_golds(tmp_path / name, text) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\nIs 1, 2 sorted?,yes\n", "line 2.*quotes"),
        ("a.csv", "question;answer\nHalf?;0,5\n", "decimal comma"),
        ("a.tsv", "question\tanswer\nHalf?\t0,5\nAll?\t1\n", "decimal comma"),
        ("a.csv", 'question,answer\nA quarter?,"0,25"\n', "decimal comma"),
        ("a.csv", "Frage,Antwort\na,1\n", "Frage,Antwort.*--question-column"),
        ("a.csv", 'question\n"a\nb\n', "line 3"),
        ("a.csv", "question,Question\na,b\n", "same name"),
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"q": "a", "id": 1}', "one of q, id"),
        ("a.jsonl", JSON_OBJECTS[0] + '\n{"question": "a', "line 2"),
        ("a.parquet", "text", "cannot read"),
        ("a.xlsx", "", "is not a .json"),
    ],
)
def test_malformed_or_ambiguous_file_is_rejected(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        load_texts_and_golds(tmp_path / name, text)


def test_column_flags_and_dropped_row_count(tmp_path, capsys):
    assert load_texts_and_golds(
        tmp_path / "a.csv", "Frage,Antwort\na,1\n,2\n", question_column="frage", answer_column="Antwort"
    ) == [("a", "1")]
    assert "dropped 1 of 2 rows with no question" in capsys.readouterr().out


@pytest.mark.parametrize("golds", [["1,000", "7"], ["1,2", "0.5"], ["1, 2"]])
def test_thousands_and_lists_are_not_decimal_commas(tmp_path, golds):
    text = "question\tanswer\n" + "".join(f"a\t{gold}\n" for gold in golds)
    assert [gold for _, gold in load_texts_and_golds(tmp_path / "a.tsv", text)] == golds


def test_data_row_with_a_column_name_is_not_the_header(tmp_path):
    assert load_texts_and_golds(tmp_path / "a.csv", ",question,type,answer\n0,a,problem,2\n") == [("a", "2")]


def test_json_gold_formats(tmp_path):
    golds = [
        27,
        27.0,
        "027",
        "1,000",
        "",
        None,
        "#REF!",
        "so 9 * 3 = 27\n#### 27",
        r"Thus $\boxed{27}$.",
        r"It is $\boxed{}$",
    ]
    text = "\n".join(json.dumps({"problem": "a", "answer": gold}) for gold in golds)
    assert [gold for _, gold in load_texts_and_golds(tmp_path / "a.jsonl", text)] == [
        "27",
        "27.0",
        "027",
        "1,000",
        None,
        None,
        None,
        "27",
        "27",
        None,
    ]


def test_verl_parquet_and_float_columns(tmp_path):
    messages = [{"role": "system", "content": "Think."}, {"role": "user", "content": "a"}]
    pd.DataFrame([{"prompt": messages, "reward_model": {"style": "rule", "ground_truth": "4"}}]).to_parquet(
        tmp_path / "a.parquet"
    )
    pd.DataFrame({"problem": ["a", "b"], "answer": [0.1, None]}).astype({"answer": "float32"}).to_parquet(
        tmp_path / "b.parquet"
    )
    assert load_texts_and_golds(tmp_path / "a.parquet") + load_texts_and_golds(tmp_path / "b.parquet") == [
        ("a", "4"),
        ("a", "0.1"),
        ("b", None),
    ]


HUB_ROWS = {
    "math math-test": {"problem": "a", "level": "Level 1", "solution": r"So $\boxed{4}$.", "type": "Algebra"},
    "dapo": {
        "prompt": "a",
        "solution": "4",
        "source_prompt": [{"role": "user", "content": "b"}],
        "reward_model": {"ground_truth": "4"},
    },
    "openrs math500 aime24": {"problem": "a", "solution": "Prose.", "answer": "4"},
    "math-pairs dapo-pairs openrs-pairs": {"original_question": "a", "rephrased_question": "b", "solution": "4"},
    "gsm8k": {"question": "a", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"},
    "amc": {"id": 0, "problem": "a", "answer": 4.0},
}


@pytest.mark.parametrize("name", tables.SHORT_NAMES)
def test_short_names_load_their_hub_schemas(name, monkeypatch):
    import datasets

    [row] = [row for names, row in HUB_ROWS.items() if name in names.split()]
    split = "test" if name in ("math-test", "math500", "gsm8k") else "train"
    splits = {"other": None, split: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: splits)
    assert load_texts_and_golds(name) == [("a", "4")]


def test_offline_hub_error_suggests_a_file():
    with pytest.raises(InputError, match="pass a downloaded file"):
        load_texts_and_golds("nobody/nothing:main:test")


def test_validation_split_removes_duplicates_from_training():
    questions = [Question(text, gold="1") for i in range(50) for text in (f"sum {i}", f"Sum  {i}")]
    training, validation = data.split_validation(questions, 256)
    assert (len(training), len(validation)) == (90, 5)
    assert not {q.text.split()[1] for q in training} & {q.text.split()[1] for q in validation}


def test_pair_is_dropped_if_either_prompt_is_too_long(random_model, capsys):
    questions = [Question("1", "2"), Question("3", "4" * 9), Question("5", "6"), Question("7" * 9, "8")]
    chat = plans.inspect_model(random_model, [])[1]
    kept = data.tokenize_questions(questions, "file", chat, Config(max_prompt_tokens=5, max_new_tokens=5), pairs=True)
    assert [(chat.decode(q.prompt), chat.decode(q.rephrased_prompt)) for q in kept] == [("1", "2"), ("5", "6")]
    assert "dropped 2 of 4 rows with a prompt over 5 tokens" in capsys.readouterr().out


def test_lone_surrogate_is_tokenized(random_model):
    chat = plans.inspect_model(random_model, [])[1]
    assert chat.encode([json.loads(r'"1+2\ud83d"')]) == chat.encode(["1+2?"])


@pytest.mark.parametrize("template", ["<s>{{ messages[-1].content }}", "{{ messages[-1].content }}", None])
def test_prompt_has_exactly_one_bos(tmp_path, template):
    save_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    backend = toy.make_tokenizer().backend_tokenizer
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template
    ).save_pretrained(tmp_path)
    [prompt] = plans.inspect_model(str(tmp_path), [])[1].encode(["12"])
    assert prompt[:3] == [1, 4, 5] and prompt.count(1) == 1


@pytest.mark.parametrize(("eos", "end"), [("</s>", "</s>"), (None, "\n\n")])
def test_fallback_template_joins_literal_paragraphs(tmp_path, eos, end):
    save_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    byte_tokenizer = ByteLevelBPETokenizer()
    byte_tokenizer.train_from_iterator([], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer._tokenizer, eos_token=eos).save_pretrained(
        tmp_path
    )
    chat = plans.inspect_model(str(tmp_path), tasks.build_preamble("Add.", [("1+1?", "2")]))[1]
    [prompt] = chat.encode(["{{ 2 + 2 }} < 5?"])
    assert chat.tokenizer.decode(prompt) == "Add.\n\n1+1?\n\n2" + end + "{{ 2 + 2 }} < 5?\n\n"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'question\nWhat is 1 + 1?\n""\nWhat is 2 + 2?\nWhat is 3 + 3?\n', [1, 3, 4]),
        ("a.csv", 'Title,\n\nquestion,answer\n\n"a\n\nb",1\n,\nquestion,answer\nc,2\n,3\nd,4\n', [2, 5, 7]),
        ("a.tsv", "question\tanswer\r\na\t1\r\n\t\r\nb\t2\r\n", [1, 3]),
        ("a.txt", "\na\n \nb\nc\n", [2, 4, 5]),
        ("a.jsonl", '\n{"question": "a"}\r\n\r\n{"question": "b"}\n{}\n{"question": "c"}', [2, 4, 6]),
        ("a.json", '[\n{"question": "a"},\n\n{"question": "b"}]', [1, 2]),
        ("a.json", '\n{"data": [{"question": "a"}, {"question": "b"}]}', [1, 2]),
        ("a.json", '{\n"question": "a"\n}\n\n{\n"question": "b"\n}', [1, 2]),
        ("a.json", '{"question": "a"} {"question": "b"}', [1, 2]),
    ],
)
def test_row_numbers_count_blank_rows(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert [q.row for q in data.load_questions(str(tmp_path / name), Config())] == expected
