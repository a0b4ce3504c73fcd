"""Every setting, with its help and its limits, and the presets."""

import argparse
import math
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, ClassVar, NoReturn

from plumbing.errors import InputError

REWARDS = ["gold", "majority", "entropy", "certainty", "format", "random"]
SYSTEM = r"Let's think step by step and output the final answer within \boxed{}."


@dataclass(frozen=True)
class Number:
    """An argparse type for a finite number from `low` to `high`."""

    kind: type
    low: float
    high: float = math.inf

    def __call__(self, text: str) -> Any:
        with suppress(ValueError):
            if self.low <= (value := self.kind(text)) <= self.high and math.isfinite(value):
                return value
        limits = f"of at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"
        raise argparse.ArgumentTypeError(
            f"give {'an integer' if self.kind is int else 'a number'} {limits}, not {text}"
        )


def parse_pattern(text: str) -> str:
    try:
        if text and not re.compile(text).groups:
            raise re.error("it has no group; put parentheses around the answer, as in 'Answer: (.+)'")
    except re.error as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None
    return text


def make_flag(default: Any, help: str, kind: Any = str, result: bool = True) -> Any:
    """A field with a flag. `kind` parses the value, or lists the choices. With result=False, a resume may change it."""
    options = (
        {"choices": kind} if isinstance(kind, list) else {"action": "store_true"} if kind is bool else {"type": kind}
    )
    return field(default=default, metadata={"argparse": {"help": help, **options}, "result": result})


@dataclass
class Config:
    """The defaults are the paper's."""

    method: str = ""
    pairs: bool = False
    model: str = make_flag("", "a Hub id or a directory; without it, the toy")
    preset: str = make_flag(
        "",
        "defaults: toy (no --model), laptop (--model), paper (--model and --data), or one-gpu (16 to 24 GB)",
        ["toy", "laptop", "one-gpu", "paper"],
    )
    reward: str = make_flag("", "the baseline to train; gold by default", REWARDS)
    data: str = make_flag("", "a file, a short name such as math, or a Hub id as OWNER/NAME[:CONFIG[:SPLIT]]")
    val_data: str = make_flag("", "validation questions, named like --data; by default a held-out tenth of --data")
    question_column: str = make_flag("", "the column of questions, if its name is unusual")
    question_template: str = make_flag("", r"builds each question from columns, as in '{passage}\n{question}'")
    answer_column: str = make_flag("", "the column of gold answers, if its name is unusual")
    rephrased_column: str = make_flag("", "the column of rephrased questions, if its name is unusual")
    rephrased_only: bool = make_flag(False, "train on the rephrased questions alone", bool)
    out: str = make_flag("", "the output directory; by default runs/METHOD-HASH", result=False)
    steps: int = make_flag(0, "training steps, K; 0 means three epochs", Number(int, 0))
    batch_size: int = make_flag(128, "questions per step, summed over all ranks", Number(int, 1))
    group_size: int = make_flag(8, "responses per question, G; advantages compare them, so at least 2", Number(int, 2))
    teacher_votes: int = make_flag(8, "teacher samples per question", Number(int, 1))
    max_new_tokens: int = make_flag(3072, "maximum response length", Number(int, 1))
    max_prompt_tokens: int = make_flag(512, "questions with longer prompts are dropped", Number(int, 1))
    system: str = make_flag(SYSTEM, "the system message")
    worked_examples: int = make_flag(0, "built-in few-shot examples before each question", Number(int, 0, 3))
    examples: str = make_flag("", "a file of your own few-shot examples, in columns question and response")
    answer_pattern: str = make_flag(
        "", "the answer is group 1 of this regex's last match; by default, the last box", parse_pattern
    )
    thinking: str = make_flag(
        "", "for chat templates that have it; by default off after few-shot examples", ["on", "off"]
    )
    temperature: float = make_flag(
        1.0, "divides the logits; 0 is greedy decoding, which training rejects", Number(float, 0)
    )
    top_p: float = make_flag(1.0, "nucleus sampling: the probability mass to sample from", Number(float, 1e-6, 1))
    lora_rank: int = make_flag(
        0, "train LoRA adapters of this rank on a frozen base; 0 trains every weight", Number(int, 0)
    )
    lr: float = make_flag(3e-6, "AdamW's peak learning rate; its default is higher with LoRA", Number(float, 0))
    lr_schedule: str = make_flag(
        "cosine", "cosine starts with a warm-up of a tenth of the steps", ["cosine", "constant"]
    )
    weight_decay: float = make_flag(0.01, "AdamW's weight decay", Number(float, 0))
    max_grad_norm: float = make_flag(1.0, "gradient clipping threshold", Number(float, 1e-6))
    kl_weight: float = make_flag(
        0.005, "KL coefficient, beta; the paper's is 0.001 with a teacher and 0.005 without", Number(float, 0)
    )
    clip: float = make_flag(0.2, "PPO clip range, epsilon in Eq. 4", Number(float, 0, 1))
    alpha_start: float = make_flag(0.99, "initial EMA decay", Number(float, 0, 1))
    alpha_end: float = make_flag(0.9999, "final EMA decay; both at 1 freeze the teacher", Number(float, 0, 1))
    loss_mean: str = make_flag(
        "response", "over responses as in Eq. 4, or tokens as in the authors' code", ["response", "token"]
    )
    updates_per_batch: int = make_flag(1, "passes over a batch; the clip acts from the second", Number(int, 1))
    seed: int = make_flag(0, "sets the data order, the sampling and the toy's start model", Number(int, 0))
    dtype: str = make_flag(
        "auto", "the compute dtype; auto selects bfloat16 where it is native", ["auto", "float32", "bfloat16"]
    )
    device: str = make_flag(
        "auto", "auto selects CUDA if it is available", ["auto", "cpu", "cuda", "mps"], result=False
    )
    engine: str = make_flag(
        "auto",
        "stock runs any model; auto selects the faster packed engine where it passes a parity check",
        ["auto", "stock", "packed"],
        result=False,
    )
    attention: str = make_flag(
        "auto", "plain turns off flash attention, CUDA graphs and torch.compile", ["auto", "plain"], result=False
    )
    micro_batch_tokens: int = make_flag(
        0, "maximum tokens in a forward pass; 0 is automatic", Number(int, 0), result=False
    )
    samples: int = make_flag(8, "responses per question, in validation and evaluation", Number(int, 1))
    val_temperature: float = make_flag(0.8, "the temperature in validation", Number(float, 0))
    eval_every: int = make_flag(20, "steps between validations; 0 turns them off", Number(int, 0), result=False)
    save_every: int | None = make_flag(
        None,
        "steps between checkpoints; 0 turns them off; by default, about every 5 minutes",
        Number(int, 0),
        result=False,
    )
    tensorboard: bool = make_flag(False, "also write the metrics for TensorBoard", bool, result=False)

    # These have no flags, and are not stored.
    INTERNAL: ClassVar = ("argv", "drop_repaired_rows")
    argv: tuple[str, ...] = field(default_factory=lambda: tuple(sys.argv[1:]))  # what our parser was given
    drop_repaired_rows: bool = False  # for work that began in a format that dropped them

    def is_due(self, step: int, every: int | None) -> bool:
        return bool(every and (step % every == 0 or step == self.steps))

    @property
    def has_reference(self) -> bool:
        """A baseline needs its second model only for the KL term."""
        return bool(self.kl_weight or not self.reward)

    def get_result_settings(self) -> dict[str, Any]:
        """The built-in settings that affect the result."""
        names = [f.name for f in fields(Config) if f.metadata.get("result", f.name not in self.INTERNAL)]
        return {name: getattr(self, name) for name in names}


PRESETS: dict[str, dict[str, Any]] = {
    "toy": dict(
        steps=600, batch_size=16, max_new_tokens=6, system="", lr=3e-4, lr_schedule="constant", kl_weight=0.001,
        val_temperature=1.0, eval_every=50, device="cpu", dtype="float32", micro_batch_tokens=4096,
    ),
    "laptop": dict(
        steps=16, batch_size=8, max_new_tokens=24, worked_examples=3, lr=1e-5, lr_schedule="constant", eval_every=16,
        micro_batch_tokens=1024,
    ),
    "one-gpu": dict(lora_rank=16, steps=150, batch_size=16, max_new_tokens=1024, samples=4, eval_every=50),
    "paper": {},
}  # fmt: skip
LORA_LEARNING_RATES = {"toy": 1e-3, "laptop": 1e-4, "one-gpu": 3e-5, "paper": 3e-5}

TEACHER_FLAGS = ["teacher_votes", "alpha_start", "alpha_end"]
# The flags of every command that samples.
SAMPLING_FLAGS = ["temperature", "top_p", "max_new_tokens", "max_prompt_tokens", "seed", "dtype", "device", "engine",
           "attention", "micro_batch_tokens", "question_column", "question_template", "answer_column", "examples",
           "thinking"]  # fmt: skip


class Parser(argparse.ArgumentParser):
    """A parser for the flags in `names`, and in `helps`. Its result omits those that were not given."""

    def __init__(self, doc: str | None, names: Iterable[str], **helps: str):
        super().__init__(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        known = {f.name: f for f in fields(Config)}
        for name in dict.fromkeys([*helps, *names]):
            options = known[name].metadata["argparse"] | ({"help": helps[name]} if name in helps else {})
            self.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def remove_box_instructions(cfg: Config, given: dict[str, Any]) -> None:
    """With --answer-pattern, nothing built in asks for a box."""
    if cfg.answer_pattern and given.get("worked_examples"):
        raise InputError(
            "the built-in few-shot examples box their answers; with --answer-pattern, give your own --examples"
        )
    if cfg.answer_pattern:
        cfg.worked_examples = 0
        cfg.system = given.get("system", "" if cfg.system == SYSTEM else cfg.system)


def training_flags(
    method: str,
    doc: str | None,
    teacher: bool = False,
    pairs: bool = False,
    argv: Sequence[object] | None = None,
    **script_flags: Any,
) -> Config:
    """Parse the command line, or `argv`, over its preset. `teacher` and `pairs` say what the method needs.

    Each of `script_flags` is a flag of the script's own, with its default: bonus=0.1 adds --bonus and cfg.bonus.
    """
    unused = {"top_p"}  # the loss scores tokens under the full distribution, so training must sample from it
    unused |= set() if method == "grpo" else {"reward"}
    unused |= set() if teacher else set(TEACHER_FLAGS)
    unused |= {"rephrased_only"} if pairs else set()
    parser = Parser(doc, [f.name for f in fields(Config) if f.metadata and f.name not in unused])
    for name, default in script_flags.items():
        if name in Config.__dataclass_fields__ or hasattr(Config, name):
            raise InputError(f"{name} is one of the built-in settings; give the script's own flag another name")
        options: Any = {"type": str if default is None else type(default)}
        if isinstance(default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument("--" + name.replace("_", "-"), default=default, help="by default %(default)s", **options)
    if argv is None:
        argv = [] if "kernel_launcher" in sys.argv[0] else sys.argv[1:]  # a notebook's arguments are its kernel's
    words = tuple(map(str, argv))
    given = vars(parser.parse_args(words))

    preset = given.setdefault("preset", "toy" if "model" not in given else "paper" if "data" in given else "laptop")
    if method == "grpo":
        method = given.setdefault("reward", "gold")
    # The script's flags become fields, so that dataclasses.replace keeps them and can change them.
    subclass = make_dataclass("Config", list(script_flags), bases=(Config,), kw_only=True) if script_flags else Config
    cfg = subclass(method, pairs, argv=words, **{"kl_weight": 0.001 if teacher else 0.005} | PRESETS[preset] | given)
    if cfg.lora_rank and "lr" not in given:
        cfg.lr = LORA_LEARNING_RATES[preset]
    remove_box_instructions(cfg, given)
    if not cfg.model and (preset != "toy" or cfg.data or cfg.val_data):
        raise InputError("the toy model only reads its built-in sums; add --model NAME")
    if preset in ("paper", "one-gpu") and not cfg.data:
        cfg.data = "math-pairs" if pairs or cfg.rephrased_only else "math"
        cfg.val_data = cfg.val_data or "math-test"
    if cfg.temperature == 0:
        raise InputError("at --temperature 0 a group's responses are identical; give a temperature above 0")
    return cfg
