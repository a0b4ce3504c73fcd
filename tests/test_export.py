"""An export reproduces the trained model in the tools that load it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import load_final_weights, load_hf_model, load_model, run_main, save_model
from gradient import make_run
from model_families import save_family
from safetensors.torch import load_file, save_file

from plumbing.errors import InputError
from plumbing.models.export import export_model
from plumbing.models.model_files import ModelFiles
from plumbing.models.rounding import round_to_dtype

NAME = "model.layers.0.mlp.up_proj.weight"
SHAPE = {"hidden_size": 128, "intermediate_size": 256}


def save_bfloat16_model(directory, **overrides):
    load_hf_model(save_model(directory, **overrides)).bfloat16().save_pretrained(directory)
    return str(directory)


def edit_weights(directory, **tensors):
    path = Path(directory) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in (load_file(path) | tensors).items()}
    path.unlink()
    save_file(weights, path, {"format": "pt"})


def compute_retained_fraction(actual, start, delta):
    """The projection of the stored update on the exact one."""
    return (((actual.float() - start.float()) * delta).sum() / delta.square().sum()).item()


def train_small_adapters(start):
    policy = make_run(start, lora_rank=2).policy
    torch.manual_seed(0)
    layer = policy.lm.get_submodule(NAME.removesuffix(".weight"))
    layer.B.data.normal_(std=5e-5)
    return policy, layer.weight, layer.compute_delta_weight().detach()


def test_stochastic_rounding_is_unbiased_and_deterministic():
    values = torch.full((200_000,), -1 - 2**-10)  # 1/8 ULP from -1
    rounded = round_to_dtype(values, torch.bfloat16)
    assert rounded.unique().tolist() == [-1 - 2**-7, -1] and rounded.equal(round_to_dtype(values, torch.bfloat16))
    assert (rounded < -1).float().mean() == pytest.approx(1 / 8, abs=0.005)
    on_grid = torch.tensor([0, 1.5, -3, torch.inf, 2**-100])
    assert round_to_dtype(on_grid, torch.bfloat16).float().equal(on_grid)


def test_lora_export_preserves_sub_ulp_update(tmp_path):
    start = save_bfloat16_model(tmp_path / "start", **SHAPE)
    policy, base, delta = train_small_adapters(start)
    export_model(policy, ModelFiles(start), tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).get_parameter(NAME)
    assert exported.dtype == torch.bfloat16 and compute_retained_fraction((base + delta).bfloat16(), base, delta) < 0.5
    assert compute_retained_fraction(exported, base, delta) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("purpose", ["evaluation", "LoRA base"])
def test_float32_export_preserves_update_in_bfloat16(tmp_path, purpose):
    load_hf_model(save_bfloat16_model(tmp_path / "start", **SHAPE)).save_pretrained(tmp_path / "start")
    policy, base, delta = train_small_adapters(tmp_path / "start")
    export_model(policy, ModelFiles(str(tmp_path / "start")), tmp_path)
    assert load_file(tmp_path / "model.safetensors")[NAME].equal(base + delta)
    if purpose == "evaluation":
        model, _ = load_model(tmp_path, dtype="bfloat16")
    else:
        model = make_run(tmp_path, dtype="bfloat16", lora_rank=1).policy
    assert compute_retained_fraction(model.lm.state_dict()[NAME], base, delta) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_full_export_matches_inference_weights(tmp_path, dtype):
    start = save_bfloat16_model(tmp_path / "start", **SHAPE)
    policy = make_run(start, dtype=dtype).policy
    torch.manual_seed(0)
    weight, delta = policy.lm.get_parameter(NAME), 1e-4 * torch.randn(256, 128)
    base = weight.detach().clone()
    weight.data += delta
    export_model(policy, ModelFiles(start), tmp_path)
    exported = load_file(tmp_path / "model.safetensors")[NAME]
    if dtype == "bfloat16":
        with policy.for_inference() as replica:
            assert exported.equal(replica.lm.get_parameter(NAME))
    else:
        assert compute_retained_fraction(exported, base, delta) == pytest.approx(1, abs=0.1)


def test_export_preserves_tensor_dtypes(small_run_flags, tmp_path):
    start = save_bfloat16_model(tmp_path / "start")
    edit_weights(start, **{"model.norm.weight": torch.ones(32), NAME: torch.ones(48, 32, dtype=torch.float16)})
    run_main("corewarding_ii", *small_run_flags, "--model", start, "--steps", 1, "--out", tmp_path / "run")
    expected = {name: weight.dtype for name, weight in load_file(f"{start}/model.safetensors").items()}
    for export in ("model", "best"):
        weights = load_file(tmp_path / "run" / export / "model.safetensors")
        assert {name: weight.dtype for name, weight in weights.items()} == expected


@pytest.mark.parametrize("family", ["qwen3_5", "tied llama"])
def test_export_copies_unloaded_tensors_except_tied(small_run_flags, tmp_path, family):
    extra = {"mtp.fc.weight": torch.randn(3, 5).bfloat16()}
    if family == "qwen3_5":  # its class hides mtp.* from the unexpected keys
        edit_weights(start := save_family(tmp_path / "start", family), **extra)
    else:
        start = save_model(tmp_path / "start", tie_word_embeddings=True)
        edit_weights(start, **extra, **{"lm_head.weight": load_hf_model(start).lm_head.weight.detach()})
    run_main("grpo", *small_run_flags, "--reward", "entropy", "--model", start, "--steps", 1, "--out", tmp_path / "run")
    assert load_final_weights(tmp_path / "run")["mtp.fc.weight"].equal(extra["mtp.fc.weight"])
    assert ("lm_head.weight" in load_final_weights(tmp_path / "run")) == (family == "qwen3_5")


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_exported_generation_config(small_run_flags, tmp_path, has_generation_config):
    start = Path(save_model(tmp_path / "start", eos_token_id=5))  # the tokenizer's EOS is 2
    (start / "generation_config.json").write_text(json.dumps({"eos_token_id": 5, "max_new_tokens": 2048}))
    if not has_generation_config:
        (start / "generation_config.json").unlink()
    run_main("corewarding_ii", *small_run_flags, "--model", start, "--steps", 1, "--out", tmp_path / "run")
    generation = load_hf_model(tmp_path / "run" / "model").generation_config
    assert (generation.eos_token_id, generation.max_new_tokens) == ([5, 2], None)


@pytest.mark.parametrize("with_base_weights", [True, False])
def test_peft_adapter_is_rejected_with_the_remedy(small_run_flags, tmp_path, with_base_weights):
    run_main("corewarding_ii", *small_run_flags, "--lora-rank", 2, "--steps", 1, "--out", tmp_path)
    if with_base_weights:
        save_model(tmp_path / "adapter")
    with pytest.raises(InputError, match="PEFT adapter.*merge_and_unload"):
        load_model(tmp_path / "adapter")


def test_gated_model_error_names_the_login_command(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def raise_gated(*args, **kwargs):
        raise GatedRepoError.__new__(GatedRepoError, "401")

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", raise_gated)
    with pytest.raises(InputError, match="gated.*hf auth login"):
        load_model("owner/gated-model")
