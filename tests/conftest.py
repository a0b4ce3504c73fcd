"""Shared fixtures and helpers: tiny random models, data files and script runners."""

import importlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

os.environ["HF_HUB_OFFLINE"] = "1"  # read when transformers is imported

import pytest
import torch
import transformers
from hypothesis import settings
from safetensors.torch import load_file

from plumbing import toy
from plumbing.data import tasks
from plumbing.flags import Config
from plumbing.models import loading, plans
from plumbing.storage import files, provenance

ROOT = Path(__file__).resolve().parent.parent
METHODS = {
    **{reward: ["grpo", "--reward", reward] for reward in ("gold", "majority", "entropy", "certainty")},
    **{name: [f"corewarding_{name}"] for name in ("i", "ii", "iii")},
}
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


SHAPE = dict(vocab_size=len(toy.WORDS), hidden_size=32, intermediate_size=48, num_hidden_layers=2,
             num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15, max_position_embeddings=2048,
             bos_token_id=1, eos_token_id=2, pad_token_id=None, tie_word_embeddings=False)  # fmt: skip


def save_model(directory, model_type="llama", **overrides):
    """Save a tiny random model, with weights large enough that attention and positions affect the logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SHAPE | overrides)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(directory)
    toy.make_tokenizer().save_pretrained(directory)
    return str(directory)


def load_model(directory, device="cpu", **flags):
    cfg = Config(model=str(directory), **{"dtype": "float32", "max_new_tokens": 12} | flags)
    return loading.load_for_inference(
        cfg.model, plans.make_plan(cfg, *plans.inspect_model(cfg.model, []), torch.device(device), training=False)
    ), cfg


def load_hf_model(directory):
    return plans.get_model_class(transformers.AutoConfig.from_pretrained(directory)).from_pretrained(
        directory, dtype=torch.float32
    )


def compute_hf_logits(lm, response):
    """Return the logits that predict `response.tokens`, from an unbatched transformers forward pass."""
    ids = torch.tensor([response.prompt + response.tokens], device=lm.device)
    return lm(ids).logits[0, len(response.prompt) - 1 : -1]


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="session")
def boxed_answer_model(tmp_path_factory):
    """A model with tied embeddings that boxes a random digit, so that votes exist and advantages are nonzero."""
    directory = save_model(tmp_path_factory.mktemp("boxed_answer_model"), tie_word_embeddings=True)
    model, tokenizer = load_hf_model(directory), toy.make_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(60):
        texts = [q.rephrased if step % 2 else q.text for q in SUM_QUESTIONS[step * 16 :][:16]]
        ids = torch.tensor(tokenizer([f"<s>{text}\\boxed{{{i % 4}}}</s>" for i, text in enumerate(texts)]).input_ids)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


SUM_QUESTIONS = tasks.generate_sums()[0][::7]
PAIRS = [
    {"question": q.text, "rephrased_question": q.rephrased, "answer": i % 4} for i, q in enumerate(SUM_QUESTIONS[:22])
]


def write_jsonl(path, rows):
    files.write_jsonl(path, rows)
    return str(path)


@pytest.fixture(scope="session")
def small_run_flags(boxed_answer_model, tmp_path_factory):
    """The flags of a 3-step CPU run with 4 steps per epoch."""
    data = write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", PAIRS)
    return ["--model", boxed_answer_model, "--data", data, "--steps", "3", "--batch-size", "5", "--group-size", "4",
            "--max-new-tokens", "6", "--lr", "1e-3", "--dtype", "float32", "--device", "cpu"]  # fmt: skip


def run_main(script, *flags):
    """Run `script.main()` in this process, with sys.argv and __main__ patched for the call."""
    module, argv = importlib.import_module(script), [str(ROOT / f"{script}.py"), *map(str, flags)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", argv)
        patch.setattr(sys, "orig_argv", [sys.executable, *argv])
        patch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=argv[0]))
        patch.setattr(provenance, "PROCESS_ID", uuid.uuid4().hex)
        module.main()


def run_subprocess(*arguments, ranks=0, check=True):
    """Run Python in a subprocess, or in `ranks` subprocesses under torchrun."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run([sys.executable, *launcher, *map(str, arguments)], cwd=ROOT, env=environment,
                            capture_output=True, text=True, timeout=240)  # fmt: skip
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def read_metrics(out):
    """Return the rows of metrics.jsonl without the timing keys."""
    rows = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if not name.startswith("seconds")} for row in rows]


def load_final_weights(out):
    return load_file(Path(out) / "model" / "model.safetensors")


def are_weights_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def backpropagate_logprobs(model, responses, temperature):
    for micro_batch in model.split_micro_batches(responses):
        model.compute_logprobs(micro_batch, temperature).sum().backward()
