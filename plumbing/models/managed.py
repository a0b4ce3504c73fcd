"""A Run's policy or teacher: an engine, with the inference replica, mixed precision and phase timing around it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fsdp
import stock
from engine import Decoder, Engine, ScoreFunction
from plumbing.models import hardware
from plumbing.models.plans import Plan
from plumbing.packed.model import PackedModel
from rollouts import Response


class ManagedModel(nn.Module, Engine):
    def __init__(self, engine: stock.Model | PackedModel, plan: Plan, role: str):
        super().__init__()
        self.engine, self.plan, self.role = engine, plan, role
        self.stop_tokens, self.decode_text = plan.chat.stop_tokens, plan.chat.decode_response
        self.max_num_seqs, self.tokenizer = engine.max_num_seqs, plan.chat.tokenizer
        self.replica: fsdp.InferenceReplica[ManagedModel] | None = None

    @property
    def lm(self) -> Any:
        return self.engine.lm

    def for_inference(self) -> AbstractContextManager["ManagedModel"]:
        """These weights, unsharded and in the compute dtype, for the duration of a `with` block."""
        return self.replica.load_weights(self) if self.replica else nullcontext(self)

    @contextmanager
    def create_decoder(self, responses: list[Response], max_new_tokens: int) -> Iterator[Decoder]:
        def describe_progress() -> str:
            finished, tokens = sum(each.finished for each in responses), sum(len(each.tokens) for each in responses)
            return f"{finished} of {len(responses)} responses, {tokens} tokens"

        self.plan.timer.begin(f"sample_{self.role}", describe_progress)
        hardware.release_freed_memory(self.device)
        with self.for_inference() as model, hardware.limit_threads(self.plan.budget.dims.parameter_count):
            if self.device.type == "cuda":  # a script, or another process, may have allocated memory since the start
                budget = self.plan.budget
                memory = min(budget.memory, budget.state_bytes + hardware.get_available_memory(self.device))
                model.engine.cache_tokens = replace(budget, memory=memory).cache_tokens
            with model.engine.create_decoder(responses, max_new_tokens) as decoder:
                yield decoder

    def split_micro_batches(self, responses: list[Response]) -> list[list[Response]]:
        micro_batches = self.engine.split_micro_batches(responses)
        self.plan.timer.part_count = len(micro_batches)
        return micro_batches

    def score_tokens(self, micro_batch: list[Response], score_fn: ScoreFunction, temperature: float) -> Tensor:
        training = torch.is_grad_enabled() and next(self.parameters()).requires_grad
        phase = "update" if training else "confidence" if self.role == "policy" else "reference"
        if phase != self.plan.timer.phase:
            hardware.release_freed_memory(self.device)
        self.plan.timer.begin(phase)
        # FSDP computes in the compute dtype by itself. Without it, the replica does, and `route_gradients` applies.
        uses_replica = self.replica is not None and not self.plan.budget.sharded
        with torch.set_grad_enabled(training), self.for_inference() if uses_replica else nullcontext(self) as model:
            scores = model.engine.score_tokens(micro_batch, score_fn, temperature)
        if uses_replica and scores.requires_grad:
            scores.register_hook(self.restore_replica)
        return scores

    def restore_replica(self, gradient: Tensor) -> None:
        """Before a backward pass, in case the teacher has used the replica since the forward pass."""
        if self.replica and self.replica.source is not self:
            with self.for_inference():
                pass

    def response_logits(self, responses: list[Response], temperature: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Like stock.Model.response_logits, but one response at a time, and only without gradients."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a Run's model cannot be trained through response_logits; pass loss_fn to grpo_update, or call "
                "compute_logprobs on each of split_micro_batches and then fsdp.average_gradients. "
                "To read logits only, use torch.no_grad()"
            )
        start = 0
        with self.for_inference() as model:
            for response in responses:
                [logits] = model.engine.score_tokens([response], lambda logits, _: logits, temperature)
                yield slice(start, start + len(logits)), logits, torch.tensor(response.tokens, device=self.device)
                start += len(logits)

    def has_finite_gradient(self, prompt: list[int]) -> bool:
        """Whether these weights can still be trained. They can diverge while every one of them is still finite."""
        with torch.enable_grad():
            scores = self.score_tokens([Response(prompt, prompt[-8:])], lambda x, _: x.float().logsumexp(-1), 1)
            scores.sum().backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in self.parameters() if weight.grad is not None])
        self.zero_grad()
        return bool(fsdp.gather_full_tensor(norm).isfinite())


def route_gradients(replica: nn.Module, policy: nn.Module) -> None:
    """Mixed precision without FSDP: add each gradient of the replica to the policy's, in float32, once it is ready."""

    def move_gradient(master: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None

    for weight, master in zip(replica.parameters(), policy.parameters(), strict=True):
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(partial(move_gradient, master))
