"""Invalid input raises a one-line InputError, before any weights load or any file is written."""

import sys
import sysconfig

import pytest
import torch
from conftest import PAIRS, run_main, save_model, write_jsonl

from plumbing import distributed
from plumbing.errors import InputError
from plumbing.models import hardware, loading
from plumbing.storage import files


@pytest.fixture
def assert_rejected(small_run_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "read_weights", None)

    def assert_input_error(message, script, *flags):
        with pytest.raises(InputError, match=message) as error:
            run_main(script, *small_run_flags, "--out", tmp_path / "out", *flags)
        assert "\n" not in str(error.value) and not (tmp_path / "out").exists()

    return assert_input_error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lern 1", "unrecognized arguments: --lern"),
        ("--group-size 1", "group-size.*at least 2"),
        ("--lr nan", "--lr"),
        ("--data nowhere.jsonl", "no file nowhere.jsonl"),
        ("--val-data maths", "math500"),
        ("--model ./nowhere", "cannot open"),
        ("--temperature 0", "above 0"),
        ("--alpha-end 2", "from 0 to 1"),
        ("--max-prompt-tokens 2", "raise --max-prompt"),
        ("--max-new-tokens 2048", "exceed the model's 2048"),
        ("--answer-column x", "one of question, rephrased_question"),
    ],
)
def test_invalid_flags(assert_rejected, flags, message):
    assert_rejected(message, "corewarding_ii", *flags.split())


@pytest.mark.parametrize(
    ("script", "message"), [("corewarding_i", "rephrase.py"), ("corewarding_iii", "rephrase.py"), ("grpo", "no gold")]
)
def test_missing_required_column(assert_rejected, tmp_path, script, message):
    assert_rejected(
        message,
        script,
        "--data",
        write_jsonl(tmp_path / "bare.jsonl", [{"question": row["question"]} for row in PAIRS]),
    )


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("gemma2", {}, "soft-caps its attention scores; use --engine stock"),
        ("llama", {}, "quantized"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}, "has experts"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
    ],
)
def test_unsupported_model_is_rejected(assert_rejected, tmp_path, model_type, overrides, message):
    model = save_model(tmp_path / "model", model_type, **overrides)
    if message == "quantized":
        path = tmp_path / "model" / "config.json"
        files.write_json(path, files.read_json(path) | {"quantization_config": {"quant_method": "gptq"}})
    assert_rejected(message, "corewarding_ii", "--model", model, "--engine", "packed")


def test_chat_template_error(assert_rejected, tmp_path):
    model = save_model(tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ raise_exception('Tools are required') }}")
    assert_rejected("Tools are required.*--model", "corewarding_ii", "--model", model)


def test_insufficient_memory(assert_rejected, monkeypatch):
    monkeypatch.setattr(hardware, "get_available_memory", lambda device: 10**5)
    assert_rejected("need .* GB .* a smaller --model", "corewarding_ii")


def test_insufficient_disk_space(assert_rejected, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    assert_rejected("free disk space", "corewarding_ii")


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_unrelated_output_directory_is_rejected(assert_rejected, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert_rejected("something other than a run", "corewarding_ii", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch has no GPU")
def test_unusable_gpu(assert_rejected, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert_rejected("cannot use the GPU.*--device cpu", "corewarding_ii", "--device", "auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert distributed.init_device("auto").type == "cpu"


def test_missing_compiler_or_headers(assert_rejected, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_flash", lambda device, dtype: True)
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert_rejected("C compiler.*--attention plain", "corewarding_ii")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert_rejected("headers.*--attention plain", "corewarding_ii")
