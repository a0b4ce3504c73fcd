"""Everything around a method's loop: the models, the batches, validation, the log, checkpoints and the export."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock
from torch import Tensor

import fsdp
from grpo import compute_learning_rate, create_optimizer
from plumbing import distributed
from plumbing.console import print_rank_zero
from plumbing.data.batches import Batch, get_step_questions
from plumbing.errors import DivergenceError, InputError
from plumbing.flags import Config
from plumbing.models import hardware, loading
from plumbing.models.managed import ManagedModel
from plumbing.progress import Progress
from plumbing.storage import files, migrations, provenance
from plumbing.training import metrics, output_directory, signals
from plumbing.training.exports import Exporter, read_best_validation
from plumbing.training.log import RunLog, format_summary
from plumbing.training.setup import Setup
from plumbing.training.validation import ValidateFunction, Validator, print_time_estimate
from rollouts import Groups

MAX_SKIPPED_UPDATES = 3  # consecutive ones, whose gradient was not finite
MAX_SAMPLER_ERROR = {torch.float32: 0.001, torch.bfloat16: 0.1}  # in nats; docs/reference.md has the normal values


class Run:
    """`reference` starts as a copy of `policy`. It is the KL reference, and the teacher if a method updates it.

    If --out holds this run and it has finished, both are its exported model, and `batches` yields nothing.
    """

    def __init__(self, cfg: Config, validate: ValidateFunction):
        self.setup = setup = Setup(cfg)
        self.cfg, self.timer = setup.cfg, setup.plan.timer
        self.lock: BaseFileLock | None = None
        self.out = distributed.run_on_rank_zero(self.acquire_directory)
        self.finished = distributed.run_on_rank_zero(lambda: output_directory.is_finished(self.out))
        self.step = self.skipped_updates = 0
        self.step_seconds: list[float] = []
        self.loop_started = self.in_loop = self.stop_requested = self.warned_of_sampler_error = False
        if self.finished:
            print_rank_zero(f"This run has finished. {format_summary(self.out)}")
            setup.start_model, setup.continued_adapters = str(self.out / "model"), None
        else:
            setup.print_plan(self.out)
        with Progress("Starting", timer=self.timer):
            self.load_models()
            self.optimizer = create_optimizer(self.policy, self.cfg)
            self.validator = Validator(validate, self.policy, setup.validation, self.cfg, self.out)
            self.exporter = Exporter(self.out, setup.identity, setup.examples, setup.validation)
            if not self.finished:
                self.restore_state()

    # What a script calls.

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """Yield each remaining step, with this rank's prompts for it. After the last, export the model."""
        if self.loop_started:  # it may have been interrupted in the middle of an update
            raise InputError(f"a Run's loop runs once; make a new Run, with --out {self.out} to resume")
        self.loop_started = True
        if self.finished:
            return
        with self.open_loop() as signal_handler:
            while self.step < self.cfg.steps and not self.stop_requested:
                self.step += 1
                self.optimizer.param_groups[0]["lr"] = compute_learning_rate(self.step, self.cfg)
                yield self.step, self.load_batch()  # the script's loop body runs here
                self.stop_requested = any(fsdp.all_gather(self.stop_requested))
                self.checkpoint_if_due(signal_handler.get_pending_signal())
            self.export_final_model()

    def gold_answers(self) -> list[str | None]:
        """Those of this step's questions, for the supervised baseline."""
        return [question.gold for question in self.questions]

    def finish_step(
        self, y: Groups, labels: metrics.Labels, rewards: Tensor, stats: dict[str, Any], teacher: Groups | None = None
    ) -> None:
        """Log the step, with a validation if one is due. A script may add metrics of its own to `stats`."""
        row = {"step": self.step} | self.timer.pop_seconds() | {"seconds": time.perf_counter() - self.step_start_time}
        row |= metrics.compute_step_metrics(y, labels, rewards, self.questions, teacher) | metrics.average_stats(stats)
        row["lr"] = compute_learning_rate(self.step, self.cfg)
        if fsdp.get_rank() == 0:
            self.log.write_sample(self.step, y, labels, rewards, self.questions[0], teacher)
        if self.cfg.is_due(self.step, self.cfg.eval_every):
            self.validate_policy(row)
        else:
            self.log.write_metrics(row)
        self.warn_of_sampler_error(row.get("sampler_logprob_error", 0))
        self.estimate_remaining_time(row["seconds"])
        self.skipped_updates = 0 if math.isfinite(row.get("grad_norm", 0)) else self.skipped_updates + 1
        if self.skipped_updates == min(MAX_SKIPPED_UPDATES, self.cfg.steps):
            raise self.create_divergence_error(f"grad_norm was not finite for {self.skipped_updates} steps")

    def stop(self) -> None:
        """End the run early, with a last validation and an export. In the loop, one rank's call stops them all."""
        self.stop_requested = True
        if not self.in_loop and not self.finished:
            with self.open_log():
                self.export_final_model()

    # Starting.

    def acquire_directory(self) -> Path:
        out, self.lock = output_directory.acquire_output_directory(self.setup.identity, self.setup.plan.budget)
        return out

    def load_models(self) -> None:
        self.timer.begin("loading the model")
        setup, adapters = self.setup, self.setup.continued_adapters
        migrate = partial(migrations.unmerge_adapters, adapters) if adapters else None
        self.policy, self.loaded_reference = loading.load_for_training(
            setup.start_model, setup.plan, self.cfg.seed, migrate
        )

    @cached_property
    def reference(self) -> ManagedModel:
        """A baseline with --kl-weight 0 loads and saves its reference only once something uses it, such as a loss."""
        reference = self.loaded_reference or loading.load_reference(self.setup.start_model, self.policy)
        if not self.finished:
            self.checkpoints.add_teacher(reference)
        return reference

    def restore_state(self) -> None:
        from plumbing.training.checkpoints import Checkpoints  # slow to import, so only after the checks

        self.checkpoints = Checkpoints(self.out, self.cfg, self.policy, self.optimizer)
        if self.cfg.eval_every:
            self.validator.load_start_votes()
        self.timer.begin("reading the checkpoint")
        self.step = self.checkpoints.load_latest(lambda: self.reference)
        distributed.run_on_rank_zero(lambda: self.exporter.rename_abandoned_best(self.step))

    @contextmanager
    def open_log(self) -> Iterator[None]:
        """Hold the output directory's lock and the log. A new run first validates its start model."""
        if fsdp.get_rank() == 0:
            self.lock = files.acquire_lock(self.out / "lock", self.out)
        try:
            with (
                hardware.limit_threads(self.setup.plan.budget.dims.parameter_count),
                RunLog(self.out, self.cfg, self.step or -1, self.timer) as self.log,
            ):
                if self.step == 0:
                    self.validate_policy({"step": 0})
                yield
        finally:
            if self.lock:
                self.lock.release(force=True)

    @contextmanager
    def open_loop(self) -> Iterator[signals.SignalHandler]:
        with self.open_log(), signals.defer_signals("step") as signal_handler:
            self.in_loop = True
            try:
                yield signal_handler
            except GeneratorExit:  # the script has left its loop, by `break` or by an exception
                if self.stop_requested:
                    self.export_final_model()
                elif not self.skipped_updates:  # otherwise the error says which checkpoint is good
                    self.report_unsaved_steps()
                raise
            finally:
                self.in_loop = False

    # Around each step.

    def load_batch(self) -> Batch:
        self.questions = fsdp.partition_by_rank(get_step_questions(self.step, self.setup.training, self.cfg))
        fsdp.seed_rank(self.cfg.seed, self.step)
        self.timer.pop_seconds()
        self.step_start_time = time.perf_counter()
        return Batch([q.prompt for q in self.questions], [q.rephrased_prompt for q in self.questions])

    def validate_policy(self, row: dict[str, Any]) -> None:
        """Log `row` with the validation metrics, unless --eval-every is 0, and update best/."""
        self.log.write_metrics(row | (self.validator.compute_metrics(self.step) if self.cfg.eval_every else {}))
        if self.cfg.eval_every:
            history = self.validator.read_history()
            self.validator.warn_of_collapse(history, self.update_best(history, is_final=False))

    def update_best(self, history: list[dict[str, Any]], is_final: bool) -> int:
        """Export the policy to best/ if the latest validation selects it. Return the step of the model there."""
        best = distributed.run_on_rank_zero(lambda: read_best_validation(self.out))
        if best != history[-1] and self.validator.create_selector().is_best(history, best, is_final):
            self.check_finite_gradients()
            self.exporter.write_model("best", self.policy, best := history[-1])
        return best["step"]

    def warn_of_sampler_error(self, error: float) -> None:
        """Only a warning, and only once: a script may edit or replay responses on purpose."""
        if error > MAX_SAMPLER_ERROR[self.setup.plan.dtype] and not self.warned_of_sampler_error:
            self.warned_of_sampler_error = True
            print_rank_zero(
                f"Step {self.step}: sampler_logprob_error is {error:.3f}, far above rounding error. Unless the script "
                "edits or replays responses, the sampler and the trainer disagree; try --engine stock."
            )

    def estimate_remaining_time(self, seconds: float) -> None:
        """Once, from the second step, since the first may include compilation; or from a very slow first step."""
        self.step_seconds.append(seconds)
        if len(self.step_seconds) == (1 if self.step_seconds[0] > 300 else 2):
            steps = self.cfg.steps - self.step
            validations = math.ceil(steps / self.cfg.eval_every) if self.cfg.eval_every else 0
            print_time_estimate("The rest of the run", steps * seconds + validations * self.validator.seconds, self.cfg)

    def checkpoint_if_due(self, pending_signal: int) -> None:
        if self.checkpoints.is_due(self.step) or pending_signal:
            self.check_finite_gradients()
            self.checkpoints.save_step(self.step)
        if pending_signal and self.step < self.cfg.steps and not self.stop_requested:
            command = "The same command" if self.cfg.out or provenance.find_main_script() else f"--out {self.out}"
            signals.exit_on_signal(pending_signal, f"Saved step {self.step}. {command} resumes.")

    def check_finite_gradients(self) -> None:
        """Diverged weights never replace a checkpoint, and are never exported."""
        if not self.policy.has_finite_gradient(self.setup.training[0].prompt):
            raise self.create_divergence_error("the weights no longer give a finite gradient")

    def create_divergence_error(self, cause: str) -> DivergenceError:
        checkpoint = "".join(
            f" The last good checkpoint is {path}." for path in self.out.glob("checkpoints/step-*[0-9]")
        )
        return DivergenceError(
            f"training diverged at step {self.step}: {cause}. Reduce --lr (now {self.cfg.lr}), or check the rewards."
            + checkpoint
        )

    # Ending.

    def report_unsaved_steps(self) -> None:
        first = self.checkpoints.step + 1
        steps = f"step {first} is" if first == self.step else f"steps {first} to {self.step} are"
        print_rank_zero(f"The loop ended early, and {steps} not saved. run.stop() saves and exports the model.")

    def export_final_model(self) -> None:
        self.check_finite_gradients()
        if self.cfg.eval_every:
            if [row["step"] for row in self.validator.read_history()[-1:]] != [self.step]:
                self.validate_policy({"step": self.step})
            self.update_best(self.validator.read_history(), is_final=True)
        if self.cfg.save_every != 0 and self.checkpoints.step < self.step:  # so that more --steps can resume it
            self.checkpoints.save_step(self.step)
        if self.cfg.lora_rank:  # before model/, which marks the run as finished
            adapters, start_model = self.setup.continued_adapters, self.setup.identity.model
            self.exporter.write_adapter(
                self.policy, migrations.read_adapter_base(adapters) if adapters else start_model.name
            )
        self.exporter.write_model("model", self.policy, {"step": self.step})
        self.finished = True
        self.log.progress.close()
        print_rank_zero(format_summary(self.out))
