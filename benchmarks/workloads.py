"""Benchmark workloads (models, questions, response lengths) and hardware throughput measurements."""

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any
from unittest.mock import patch

import torch
import transformers

import sampling
from plumbing import data
from plumbing.data import tasks
from plumbing.data.chat import Chat
from plumbing.flags import Config
from rollouts import Response

SHAPES = {
    "tiny-shape": dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=8, vocab_size=64),
    "qwen3-0.6b-shape": dict(
        hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16, tie_word_embeddings=True
    ),
    "qwen3-1.7b-shape": dict(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16, tie_word_embeddings=True
    ),
    "qwen3-4b-shape": dict(
        hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_attention_heads=32, tie_word_embeddings=True
    ),
    "qwen3-8b-shape": dict(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32),
}


@dataclass
class Workload:
    model: str
    questions: int
    max_new_tokens: int
    prompt_tokens: int = 0  # join questions until a prompt is this long; 0 leaves them as they are
    median_length: int = 0  # force log-normal response lengths; 0 lets the model stop
    spread: float = 0
    trl_micro_batch: int = 4  # responses in one of TRL's forward passes, which pads them to the longest

    def get_lengths(self) -> list[int]:
        """Return log-normal quantiles, identical at every step so that all trainers do the same work."""
        rows = 8 * self.questions if self.median_length else 0
        quantiles = [2.718 ** (self.spread * NormalDist().inv_cdf((i + 0.5) / rows)) for i in range(rows)]
        lengths = [max(2, min(self.max_new_tokens, round(self.median_length * q))) for q in quantiles]
        return random.Random(0).sample(lengths, rows)


WORKLOADS = {
    "math": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 256, trl_micro_batch=8),
    "long-prompts": Workload("HuggingFaceTB/SmolLM2-360M-Instruct", 2, 32, prompt_tokens=500),
    "long-tail": Workload(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 1024, median_length=64, spread=2.2, trl_micro_batch=2
    ),
    "gpu": Workload("qwen3-1.7b-shape", 16, 1024, prompt_tokens=128, median_length=512, spread=0.5, trl_micro_batch=8),
}


def force_response_lengths(lengths: list[int]) -> Any:
    """Return a patch that assigns `lengths` cyclically to sampled responses, ignoring stop tokens."""
    length_cycle, limits, append_token = itertools.cycle(lengths), dict[Response, int](), sampling.append_token

    def create_response(prompt: list[int]) -> Response:
        response = Response(prompt)
        limits[response] = next(length_cycle)
        return response

    return patch.multiple(
        sampling,
        Response=create_response,
        append_token=lambda response, token, *_: append_token(response, token, set(), limits[response]),
    )


def save_random_model(name: str, directory: Path, device: torch.device, weights: bool = True) -> str:
    """Save a random model with a Qwen3 shape, and a tokenizer of the same size whose tokens are integers."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    word_tokenizer = Tokenizer(
        models.WordLevel(
            {"</s>": 0} | {str(i): i for i in range(1, SHAPES[name].get("vocab_size", 151669))}, unk_token="1"
        )
    )
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, eos_token="</s>", pad_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(directory)
    config = transformers.AutoConfig.for_model(
        "qwen3", num_key_value_heads=8, head_dim=128, eos_token_id=0, **SHAPES[name]
    )
    config.save_pretrained(directory)
    if weights:
        with device:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    return str(directory)


def make_questions(workload: Workload, source: str, count: int, chat: Chat) -> list[dict[str, Any]]:
    pool = data.load_questions(source, Config()) if source else tasks.generate_word_problems()[0]
    rng, rows = random.Random(0), list[dict[str, Any]]()
    while len(rows) < count:
        text = rng.choice(pool).text
        if workload.prompt_tokens:
            token_budget = workload.prompt_tokens - len(chat.encode([""])[0])
            ids = chat.tokenizer.encode(" ".join(q.text for q in rng.choices(pool, k=60)), add_special_tokens=False)
            text = chat.decode(ids[:token_budget])
        if len(chat.encode([text])[0]) <= 512:
            rows.append({"question": text, "rephrased_question": "Solve this. " + text, "answer": "1"})
    return rows


def measure_min_seconds(function: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix multiplication."""
    n = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, n, n, device=device).to(dtype)
    return 2 * n**3 / measure_min_seconds(lambda: a @ b.T, device)


def measure_bandwidth(device: torch.device) -> float:
    """Return the bytes per second, read plus written, of a large copy."""
    a, b = torch.rand(2, 2**29 if device.type == "cuda" else 2**27, device=device)
    return 2 * a.nbytes / measure_min_seconds(lambda: a.copy_(b), device)
