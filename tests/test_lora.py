"""LoRA: lora.py against PEFT, and end-to-end runs."""

import json

import peft
import pytest
import torch
from conftest import (
    METHODS,
    are_weights_equal,
    backpropagate_logprobs,
    load_final_weights,
    load_hf_model,
    read_metrics,
    run_main,
    run_subprocess,
    save_model,
)
from gradient import GROUPS, make_run, run_update
from model_families import FAMILY_NAMES, save_family
from safetensors.torch import load_file
from test_resume import interrupt_at_step
from test_sampling import PROMPTS, sample_with_logits
from test_update import assert_gradients_close

import grpo
import lora
from corewarding_ii import ema_update
from plumbing.errors import InputError
from plumbing.flags import training_flags
from plumbing.models import adapters
from plumbing.models.export import export_model
from plumbing.models.model_files import ModelFiles
from plumbing.run import Run
from rollouts import Groups
from stock import Model

INPUT_IDS = torch.tensor([[1, 4, 2, 6, 7, 2, 9, 11]])


@torch.no_grad()
def perturb_weights(model, scale=0.03):
    torch.manual_seed(1)
    for weight in model.parameters():
        weight += scale * torch.randn_like(weight)


def load_with_peft(policy, start, directory):
    directory.mkdir()
    adapters.write_peft_adapter(policy.lm, str(start), directory)
    return peft.PeftModel.from_pretrained(load_hf_model(start), directory, is_trainable=True).eval()


def test_adapters_without_trainer(random_model):
    lm = load_hf_model(random_model)
    before = lm(INPUT_IDS).logits
    lora.add_adapters(lm, rank=2)
    policy, teacher = Model(lm), Model(lora.copy_with_shared_base(lm))
    assert torch.equal(lm(INPUT_IDS).logits, before)
    assert [name[-2:] for name, _ in policy.named_parameters()] == [".A", ".B"] * 14
    assert all(a is b for a, b in zip(policy.buffers(), teacher.buffers(), strict=True))
    perturb_weights(policy)
    assert torch.equal(teacher.lm(INPUT_IDS).logits, before) and not torch.allclose(
        lm(INPUT_IDS).logits, before, atol=0.01
    )
    ema_update(teacher, policy, 0)
    torch.testing.assert_close(teacher.lm(INPUT_IDS).logits, lm(INPUT_IDS).logits)


@pytest.mark.parametrize("memory", [1e12, 1], ids=["saved", "recomputed"])
@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_gradient_matches_peft(tmp_path, engine, memory):
    start = save_model(tmp_path / "start", "qwen2", tie_word_embeddings=True)  # with biases
    policy = make_run(start, lora_rank=4, engine=engine).policy
    policy.plan.budget.memory = memory
    perturb_weights(policy)
    peft_model = load_with_peft(policy, start, tmp_path / "adapter")
    responses = Groups(GROUPS).rows
    backpropagate_logprobs(policy, responses, 1)
    for response in responses:
        logits = peft_model(torch.tensor([response.prompt + response.tokens])).logits[0, len(response.prompt) - 1 : -1]
        grpo.token_logprobs(logits, torch.tensor(response.tokens)).sum().backward()
    expected = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight").replace("lora_", ""): weight.grad
        for name, weight in peft_model.named_parameters()
        if weight.requires_grad
    }
    assert_gradients_close({name: weight.grad for name, weight in policy.lm.named_parameters()}, expected, 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_sampling_applies_adapters_on_large_layers(tmp_path, dtype, tolerance):
    start = save_model(tmp_path, "qwen2", hidden_size=320, intermediate_size=320, initializer_range=0.03)
    run = make_run(start, lora_rank=4, dtype=dtype, max_new_tokens=5)
    perturb_weights(run.policy, 0.01)
    for response, logits in sample_with_logits(run.policy, PROMPTS, 2, run.cfg):
        with torch.no_grad():
            [(_, expected, _)], [(_, base, _)] = (
                list(m.response_logits([response], 1)) for m in (run.policy, run.reference)
            )
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert (logits - base).abs().max() > 0.2


@pytest.mark.parametrize("name", sorted(set(FAMILY_NAMES) - {"gpt2"}))
def test_every_family_merges_and_loads_in_peft(tmp_path, name):
    start = save_family(tmp_path / "start", name)
    run = make_run(start, lora_rank=2, lr=0.01, engine="stock")
    before = run.policy.lm(INPUT_IDS).logits
    run_update(run)
    trained = run.policy.lm(INPUT_IDS).logits
    assert not torch.allclose(trained, before, atol=1e-3)
    export_model(run.policy, ModelFiles(start), tmp_path)
    torch.testing.assert_close(load_hf_model(tmp_path)(INPUT_IDS).logits, trained, atol=1e-4, rtol=0)
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(f"{start}/model.safetensors").keys()
    if name != "mamba":  # PEFT refuses to adapt its output projection
        (directory := tmp_path / "adapter").mkdir()
        adapters.write_peft_adapter(run.policy.lm, start, directory)
        loaded = (peft.AutoPeftModel if name == "qwen3_5" else peft.AutoPeftModelForCausalLM).from_pretrained(directory)
        torch.testing.assert_close(loaded(INPUT_IDS).logits, trained, atol=1e-4, rtol=0)
        assert len({path.stat().st_mode for path in directory.iterdir()}) == 1  # a server may run as another user


def test_model_without_linear_layers_is_rejected(tmp_path):
    with pytest.raises(InputError, match="gpt2.*--lora-rank 0"):
        make_run(save_family(tmp_path, "gpt2"), lora_rank=2)


@pytest.mark.parametrize("method", METHODS)
def test_run_exports_merged_model_and_adapter(small_run_flags, boxed_answer_model, tmp_path, monkeypatch, method):
    runs, export_final_model = [], Run.export_final_model
    monkeypatch.setattr(Run, "export_final_model", lambda run: (runs.append(run), export_final_model(run)))
    run_main(*METHODS[method], *small_run_flags, "--lora-rank", 2, "--lr", 0.01, "--out", tmp_path)
    lm, start = runs[0].policy.lm, load_hf_model(boxed_answer_model)
    assert all(torch.equal(lm.get_buffer(name), weight) for name, weight in start.named_parameters())
    lm.set_attn_implementation("sdpa")
    trained = lm(INPUT_IDS).logits
    assert not torch.allclose(trained, start(INPUT_IDS).logits, atol=1e-2)
    for loaded in (
        load_hf_model(tmp_path / "model"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        torch.testing.assert_close(loaded(INPUT_IDS).logits, trained, atol=1e-4, rtol=0)
    assert all(name.split(".")[-1] in ("A", "B") or name.startswith("adam") for name in runs[0].checkpoints.state)


def test_resume_is_exact_and_extension_keeps_adapter(small_run_flags, tmp_path):
    flags = ["corewarding_ii", *small_run_flags, "--lora-rank", 2, "--dtype", "bfloat16"]
    run_main(*flags, "--out", tmp_path / "uninterrupted")
    interrupt_at_step(2, flags, out := tmp_path / "resumed")
    with pytest.raises(InputError, match="lora_rank was 2"):
        run_main(*flags, "--lora-rank", 4, "--out", out)
    run_main(*flags, "--out", out)
    assert are_weights_equal(load_final_weights(tmp_path / "uninterrupted"), load_final_weights(out))
    assert read_metrics(tmp_path / "uninterrupted") == read_metrics(out)
    run_main(*flags, "--steps", 4, "--out", out)
    first, longer = (load_file(out / name / "adapter_model.safetensors") for name in ("adapter-3", "adapter"))
    assert are_weights_equal(first, load_file(tmp_path / "uninterrupted/adapter/adapter_model.safetensors"))
    assert not are_weights_equal(first, longer)


def test_training_from_an_export_starts_new_adapters(small_run_flags, tmp_path):
    run_main("corewarding_ii", *small_run_flags, "--lora-rank", 2, "--out", tmp_path / "a")
    run_main(
        "corewarding_ii",
        *small_run_flags,
        "--lora-rank",
        4,
        "--model",
        tmp_path / "a/model",
        "--lr",
        0,
        "--out",
        tmp_path / "b",
    )
    assert are_weights_equal(load_final_weights(tmp_path / "a"), load_final_weights(tmp_path / "b"))
    config = json.loads((tmp_path / "b/adapter/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (4, str(tmp_path / "a/model"))


def test_disk_space_remedy_is_sufficient(small_run_flags, boxed_answer_model, tmp_path, monkeypatch):
    free_bytes = 6 * load_hf_model(boxed_answer_model).num_parameters()
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": free_bytes}))
    flags = ["corewarding_ii", *small_run_flags, "--lora-rank", 1, "--out", tmp_path]
    with pytest.raises(InputError, match="or give .*--eval-every 0") as error:
        run_main(*flags)
    run_main(*flags, *str(error.value).split("or give ")[1].split())


def test_evaluation_reproduces_final_validation(small_run_flags, tmp_path):
    run_main("corewarding_ii", *small_run_flags, "--lora-rank", 2, "--out", tmp_path)
    run_main("evaluate", "--model", tmp_path / "model", "--device", "cpu", "--out", tmp_path / "scores")
    [scores] = json.loads((tmp_path / "scores/scores.json").read_text())["scores"].values()
    assert scores["avg@8"] == read_metrics(tmp_path)[-1]["val_accuracy"]


def test_three_rank_gradient_matches_single_rank(random_model, tmp_path):
    run_subprocess("tests/gradient.py", random_model, tmp_path / "gradients.pt", "--adapters", ranks=3)
    for engine, actual in torch.load(tmp_path / "gradients.pt").items():
        assert_gradients_close(actual, run_update(make_run(random_model, lora_rank=2, engine=engine))[0])


@pytest.mark.parametrize(
    ("flags", "lora_rank", "learning_rate"),
    [
        ("--lora-rank 8", 8, 1e-3),
        ("--lora-rank 8 --lr 3e-4", 8, 3e-4),
        ("--model m --preset one-gpu", 16, 3e-5),
        ("--model m --preset one-gpu --lora-rank 0", 0, 3e-6),
    ],
)
def test_default_learning_rate_depends_on_lora_rank(flags, lora_rank, learning_rate):
    cfg = training_flags("ii", "", argv=flags.split())
    assert (cfg.lora_rank, cfg.lr) == (lora_rank, learning_rate)
