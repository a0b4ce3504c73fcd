"""Only the final answer of the model's own turn is graded, whatever the chat format."""

from dataclasses import replace

import pytest
import torch
import transformers
from conftest import load_model, save_model
from tokenizers import ByteLevelBPETokenizer

import sampling
from plumbing.errors import InputError

GENERATION_PROMPT = "{%% if add_generation_prompt %%}%s{%% endif %%}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += GENERATION_PROMPT % "<|im_start|>assistant\n"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
) + GENERATION_PROMPT % "<|start|>assistant"
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
CONTENT_PARTS = (
    "{% for m in messages %}{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}{% endfor %}"
)


def load_chat_model(directory, template, special_tokens):
    save_model(directory, vocab_size=257 + len(special_tokens), eos_token_id=0)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], show_progress=False, special_tokens=["<eos>", *special_tokens])
    options = {"tokenizer_object": tokenizer._tokenizer, "eos_token": "<eos>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(**options).save_pretrained(directory)
    return load_model(directory, max_new_tokens=200)


@pytest.fixture
def emit_text(tmp_path, monkeypatch):
    """Return the response of a model that emits `text`, and then EOS."""

    def sample_scripted(template, special_tokens, text, pattern=""):
        model, cfg = load_chat_model(tmp_path, template, special_tokens)
        tokens = iter([*model.plan.chat.tokenizer.encode(text), 0])
        monkeypatch.setattr(sampling, "sample_next_token", lambda *_: (torch.tensor([next(tokens)]), torch.zeros(1)))
        return sampling.sample(model, model.plan.chat.encode(["1"]), 1, replace(cfg, answer_pattern=pattern))[0][0]

    return sample_scripted


@pytest.mark.parametrize("opened_by_template", [False, True])
@pytest.mark.parametrize(("suffix", "expected"), [("", None), ("{close}No idea.", None), (r"{close}\boxed{{5}}", "5")])
@pytest.mark.parametrize(
    "delimiters",
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"),
     ("<|START_THINKING|>", "<|END_THINKING|>")],
)  # fmt: skip
def test_box_inside_reasoning_is_not_an_answer(emit_text, delimiters, suffix, expected, opened_by_template):
    opening, closing = delimiters
    template = CHATML + GENERATION_PROMPT % (opening * opened_by_template)
    text = opening * (not opened_by_template) + r"\boxed{4}, or not" + suffix.format(close=closing)
    assert emit_text(template, ["<|im_start|>", "<|im_end|>", *delimiters], text).answer == expected


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("<|end|><|start|>assistant<|channel|>final<|message|>positive<|return|>", "positive"),
        ("<|end|><|start|>assistant<|channel|>final<|message|>unclear<|return|>", None),
        ("<|end|><|start|>user<|message|>And?<|end|><|start|>assistant<|channel|>final<|message|>positive", None),
        ("", None),
    ],
)
def test_only_the_final_channel_is_graded(emit_text, suffix, expected):
    text = "<|channel|>analysis<|message|>It is not negative." + suffix
    assert emit_text(HARMONY, HARMONY_TOKENS, text, r"(?i)\b(positive|negative)\b").answer == expected


@pytest.mark.parametrize("is_token", [True, False])
def test_new_turn_ends_the_response(emit_text, is_token):
    tokens = ["<|im_start|>", "<|im_end|>"] if is_token else ["<|im_end|>"]
    response = emit_text(CHATML, tokens, "\\boxed{9}<|im_start|>user\nWhat is 2 + 3? \\boxed{5}")
    assert (response.text, response.answer) == (r"\boxed{9}", "9")
    assert (len(response.tokens) == len(r"\boxed{9}") + 1) == is_token


def test_plain_text_header_does_not_end_the_response(emit_text):
    template = "{% for m in messages %}{{ 'Question: ' if m.role == 'user' }}{{ m.content }}\n{% endfor %}"
    assert emit_text(template, [], r"Question: restated. \boxed{9}").answer == "9"


def test_template_with_content_parts_gets_the_question(tmp_path):
    chat = load_chat_model(tmp_path, CONTENT_PARTS, [])[0].plan.chat
    assert chat.decode(chat.encode(["What is 2 + 3?"])[0]) == "What is 2 + 3?"


def test_template_that_drops_the_question_is_rejected(tmp_path):
    with pytest.raises(InputError, match="leaves the question out"):
        load_chat_model(tmp_path, "{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}", [])
