"""The toy's start model: a tiny Llama that has partly learned addition, pre-trained on first use and cached.

It is trained first on correct sums, and then on sums of which 40% are off by up to 20, symmetrically. So one
sample is mostly wrong while a vote is mostly correct, as with a real base model, and no wrong answer is favored.
"""

import os
import random
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tqdm import trange

from plumbing import distributed
from plumbing.data import tasks
from plumbing.models.plans import silence_transformers
from plumbing.storage import files

WORDS = ["<unk>", "<s>", "</s>", *"0123456789", "+", "=", "add ", " to ", ":", "\\boxed{", "}"]
REQUIRED_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
STEPS, BATCH_SIZE, LR = 750, 128, 6e-3
CLEAN_FRACTION, LABEL_NOISE = 0.6, 0.4  # the fraction of steps with correct sums only, and of wrong sums after them


def prepare_start_model(seed: int) -> str:
    """Return the model's directory. Only rank 0 pre-trains, since save_pretrained writes nothing on other ranks."""
    return distributed.run_on_rank_zero(lambda: str(fill_cache(seed)))


def fill_cache(seed: int) -> Path:
    """Of several processes that start at once, one pre-trains and the others wait."""
    cache = Path(os.environ.get("COREWARDING_CACHE") or Path.home() / ".cache" / "corewarding")
    sources = [Path(module).read_text(encoding="utf-8") for module in (__file__, tasks.__file__)]
    directory = cache / f"toy-{seed}-{files.compute_digest(sources)}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not all((directory / name).exists() for name in REQUIRED_FILES):
            partial = directory.with_suffix(".partial")
            for incomplete in (partial, directory):
                shutil.rmtree(incomplete, ignore_errors=True)
            tokenizer = make_tokenizer()
            with silence_transformers():
                pretrain_model(tokenizer, seed).save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            partial.rename(directory)
    return directory


def make_tokenizer() -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"\\boxed\{|add | to |."), "isolated")
    words.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template="<s>{{ messages[-1].content }}", **special
    )


def pretrain_model(tokenizer: Any, seed: int, steps: int = STEPS) -> Any:
    """Next-token training on the training sums in both paraphrases. The validation sums are never used."""
    questions = tasks.generate_sums()[0]
    prompts = tokenizer([f"<s>{text}" for q in questions for text in (q.text, q.rephrased)]).input_ids
    answers = tokenizer([f"\\boxed{{{n:03}}}</s>" for n in range(220)]).input_ids
    # Prompts differ in length by a token. The shorter repeat their stop token, which is not scored.
    width, scored = max(map(len, prompts)) + len(answers[0]), torch.arange(len(answers[0]))

    rng, threads = random.Random(seed), torch.get_num_threads()
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the cached weights must not depend on the thread count
    config: Any = transformers.LlamaConfig.from_dict({
        "vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 8, "initializer_range": 0.08,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    })  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    # Muon learns this in fewer steps than AdamW, but takes matrices only.
    matrices = [weight for name, weight in model.named_parameters() if "proj" in name]
    others = [weight for name, weight in model.named_parameters() if "proj" not in name]
    optimizers = [
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98)),
    ]
    print("Pre-training the toy, once for each seed.", flush=True)
    for step in trange(steps, unit="step", leave=False, disable=None):  # a bar only on a terminal
        rows, starts = [], []
        for i in rng.choices(range(len(prompts)), k=BATCH_SIZE):
            error = rng.randint(-20, 20) if step > CLEAN_FRACTION * steps and rng.random() < LABEL_NOISE else 0
            row = prompts[i] + answers[abs(int(questions[i // 2].gold or 0) + error)]
            rows.append(row + row[-1:] * (width - len(row)))
            starts.append([len(prompts[i])])
        ids, index = torch.tensor(rows), (torch.arange(BATCH_SIZE)[:, None], torch.tensor(starts) + scored)
        logits = model(ids[:, :-1], use_cache=False).logits[index[0], index[1] - 1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[index].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        # Warm up, and decay before the noise starts, which at a high learning rate would erase the addition.
        lr_scale = min((step + 1) / 50, 1, max(4 * (CLEAN_FRACTION - step / steps), 0.4 * (1 - step / steps)))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LR * lr_scale
            optimizer.step()
        model.zero_grad()
    torch.set_num_threads(threads)
    return model
