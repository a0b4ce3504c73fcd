"""The jobs of test_ranks.py. They share one launch, because torchrun's startup takes longer than any job."""

import sys
from contextlib import suppress
from pathlib import Path

from conftest import METHODS, run_main
from test_resume import interrupt_at_step

import fsdp

if __name__ == "__main__":
    out, flags = Path(sys.argv[1]), sys.argv[2:]
    for method, script in METHODS.items():
        run_main(*script, *flags, "--out", out / method)
    run_main("corewarding_iii", *flags, "--batch-size", 1, "--dtype", "bfloat16", "--out", out / "idle")
    interrupt_at_step(2, ["corewarding_ii", *flags, "--lora-rank", 2], out / "adapters-resumed")
    for name in ("adapters", "adapters-resumed"):
        run_main("corewarding_ii", *flags, "--lora-rank", 2, "--out", out / name)
    run_main("grpo", "--reward", "entropy", *flags, "--batch-size", 1, "--out", out / "idle-entropy")
    for name in ("resumed", "two-to-one"):
        interrupt_at_step(2, ["corewarding_ii", *flags], out / name)
    for name in ("resumed", "one-to-two"):
        run_main("corewarding_ii", *flags, "--out", out / name)
    run_main("evaluate", "--model", out / "ii" / "model", "--device", "cpu", "--out", out / "scores")
    with suppress(SystemExit):  # this model emits no markers, so every paraphrase is rejected
        run_main(
            "rephrase",
            *flags[:4],
            "--max-new-tokens",
            6,
            "--batch-size",
            7,
            "--device",
            "cpu",
            "--out",
            out / "pairs.jsonl",
        )
    if fsdp.get_rank() == 1:
        vars(sys.modules["corewarding_ii"])["ema_update"] = lambda *_: 1 / 0
    run_main("corewarding_ii", *flags, "--out", out / "failed")
