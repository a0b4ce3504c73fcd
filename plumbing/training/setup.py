"""Everything that a run reads and checks before it loads any weights or writes any file."""

import importlib.util
from pathlib import Path

import fsdp
from plumbing import distributed, toy
from plumbing.console import print_rank_zero
from plumbing.data import batches, tasks
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models import plans
from plumbing.models.model_files import ModelFiles
from plumbing.storage import migrations
from plumbing.training import output_directory
from plumbing.training.model_selection import MIN_QUESTIONS


class Setup:
    def __init__(self, cfg: Config):
        if cfg.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise InputError("--tensorboard needs its package: pip install tensorboard")
        device = distributed.init_device(cfg.device)
        stored = migrations.read_record(Path(cfg.out) / "config.json") if cfg.out else {}
        training, held_out = batches.read_questions(migrations.migrate_config(cfg, stored))
        self.examples = tasks.load_few_shot_examples(cfg)
        self.start_model = cfg.model or toy.prepare_start_model(cfg.seed)
        preamble = tasks.build_preamble(cfg.system, self.examples)
        lm_config, chat = plans.inspect_model(self.start_model, preamble, cfg.thinking)
        self.training, held_out = batches.tokenize_splits(training, held_out, chat, cfg)
        self.cfg = batches.derive_schedule(cfg, len(self.training))

        # Agreement needs no gold, so training questions can supplement a validation set that is too small to select on.
        # Earlier formats did so only for an empty one, and a run's validations must stay comparable.
        minimum = 1 if migrations.began_before_format_3(stored) else MIN_QUESTIONS
        self.validation = held_out + (
            batches.sample_unlabeled(self.training, held_out) if len(held_out) < minimum else []
        )
        questions = self.training + self.validation
        self.plan = plans.make_plan(self.cfg, lm_config, chat, device, training=True, questions=questions)
        start_files = distributed.run_on_rank_zero(lambda: ModelFiles(self.start_model))
        self.identity = output_directory.build_identity(self.cfg, start_files, self.training, held_out)
        self.continued_adapters = migrations.find_continued_adapters(cfg, stored)

    def print_plan(self, out: Path) -> None:
        cfg, plan = self.cfg, self.plan
        reason = {"toy": "no --model", "laptop": "--model alone", "paper": "--model with --data"}.get(cfg.preset)
        adapters = f" and {plan.budget.trained_parameters / 1e6:.2f}M in adapters" if cfg.lora_rank else ""
        print_rank_zero(
            f"Preset {cfg.preset}{f' (the default for {reason})' if reason else ''}: {cfg.model or 'the toy model'}, "
            f"{plan.budget.dims.parameter_count / 1e6:.1f}M parameters{adapters}, in {str(plan.dtype)[6:]} on "
            f"{fsdp.get_world_size()} x {plan.device.type}, with {plan.describe_engine()}.\n"
            f"{cfg.steps} steps of {cfg.batch_size} questions{' x 2 paraphrases' * cfg.pairs} x {cfg.group_size} "
            f"responses of up to {cfg.max_new_tokens} tokens; {len(self.training)} training and "
            f"{len(self.validation)} validation questions. Writing to {out}"
        )
