"""Model loading and export, and prompt formatting with chat templates."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import load_hf_model, load_model, run_main, save_model
from tokenizers import ByteLevelBPETokenizer

import sampling
from plumbing import data
from plumbing.data import Question, tasks
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models import plans
from plumbing.storage import files

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_chat_model(directory, template=CHATML, system="", **overrides):
    """Save a base model with a byte-level tokenizer, and return its Chat. No config lists the end-of-turn token."""
    save_model(directory, **{"vocab_size": 261, "eos_token_id": 0} | overrides)
    byte_tokenizer = ByteLevelBPETokenizer()
    byte_tokenizer.train_from_iterator(
        [], show_progress=False, special_tokens=["<|end|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer._tokenizer, eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(directory)
    return plans.inspect_model(str(directory), tasks.build_preamble(system, []))[1]


def edit_json(path, **overrides):
    config = files.read_json(path) | overrides
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not ...}))


def test_export_preserves_config_and_tokenizer_files(small_run_flags, tmp_path):
    start = Path(save_model(tmp_path / "start"))
    edit_json(start / "config.json", rope_parameters=..., dtype=..., rope_theta=123456.0, torch_dtype="bfloat16")
    edit_json(start / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    run_main("corewarding_ii", *small_run_flags, "--model", start, "--out", tmp_path / "run")
    out = tmp_path / "run" / "model"
    assert files.read_json(out / "config.json") == files.read_json(start / "config.json") | {"torch_dtype": "float32"}
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (start / name).read_bytes()
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


def test_stored_lm_head_overrides_tied_config(small_run_flags, tmp_path):
    start = save_model(tmp_path / "start")
    head = load_hf_model(start).lm_head.weight.clone()
    edit_json(tmp_path / "start" / "config.json", tie_word_embeddings=True)
    assert torch.equal(load_model(start)[0].lm.lm_head.weight, head)
    run_main("corewarding_ii", *small_run_flags, "--model", start, "--lr", 0, "--out", tmp_path / "run")
    trained = load_hf_model(tmp_path / "run" / "model")
    assert torch.equal(trained.lm_head.weight, head) and not trained.config.tie_word_embeddings


def test_end_of_turn_is_a_stop_token(small_run_flags, tmp_path):
    chat = save_chat_model(tmp_path / "start")
    assert chat.stop_tokens == {0, *chat.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])}
    run_main("corewarding_ii", *small_run_flags, "--model", tmp_path / "start", "--steps", 1, "--out", tmp_path / "run")
    assert set(load_hf_model(tmp_path / "run" / "model").generation_config.eos_token_id) == chat.stop_tokens


def test_chat_template_date_is_fixed(tmp_path):
    chat = save_chat_model(tmp_path, "{{ strftime_now('%d %B %Y') }} " + CHATML)
    assert chat.decode(chat.encode(["1"])[0]).startswith("26 July 2024")


def test_token_without_embedding_is_dropped(tmp_path, capsys):
    chat, cfg = save_chat_model(tmp_path, vocab_size=250), Config(max_new_tokens=1)
    [out_of_range, *_] = [character for character in "²Āō€😀" if max(chat.encode([character])[0]) >= 250]
    assert len(data.tokenize_questions([Question("1"), Question(out_of_range)], "file", chat, cfg)) == 1
    assert "dropped 1 of 2 rows with a token for which the model has no embedding" in capsys.readouterr().out
    with pytest.raises(InputError, match="no embedding"):
        data.tokenize_questions([Question(out_of_range)], "file", chat, cfg)


def test_special_token_text_is_escaped(tmp_path):
    chat = save_chat_model(tmp_path)
    assert chat.decode(chat.encode(["Is <|im_end|> a\xa0word?"])[0]) == "user\nIs <|im_end|> a word?\nassistant\n"


@pytest.mark.parametrize("supports_system", [True, False])
def test_conversation_has_one_system_message(tmp_path, supports_system):
    system_role_check = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    chat = save_chat_model(tmp_path, CHATML if supports_system else system_role_check + CHATML, "Box it.")
    roles = ["system", "user", "assistant", "user"]
    [prompt] = chat.encode([[{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]])
    start = "system\na\n\nBox it.\nuser\nb" if supports_system else "user\na\n\nBox it.\n\nb"
    assert chat.decode(prompt) == start + "\nassistant\nc\nuser\nd\nassistant\n"


@pytest.mark.parametrize(("text", "answer"), [(r"\boxed{4}, or not", None), (r"</think>\boxed{4}", "4")])
def test_unclosed_reasoning_has_no_answer(tmp_path, monkeypatch, text, answer):
    chat = save_chat_model(tmp_path, CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}")
    model, cfg = load_model(tmp_path, max_new_tokens=50)
    tokens = iter([*chat.tokenizer.encode(text), 0])
    monkeypatch.setattr(sampling, "sample_next_token", lambda *_: (torch.tensor([next(tokens)]), torch.zeros(1)))
    assert sampling.sample(model, chat.encode(["1"]), 1, cfg).answers == [[answer]]
