"""A transformers model that runs on packed tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fsdp
from engine import Engine, ScoreFunction, apply_temperature
from plumbing.models.plans import Plan
from plumbing.packed.attention import Layout, attend_with_layout
from plumbing.packed.features import get_windows, transform_logits
from plumbing.packed.flash_cache import FlashCache
from plumbing.packed.packing import PackedBatch, split_by_tokens
from plumbing.packed.plain_cache import PlainCache
from plumbing.packed.scheduler import Scheduler
from rollouts import Response, pad_token_values


class PackedModel(nn.Module, Engine):
    def __init__(self, lm: Any, plan: Plan):
        super().__init__()
        transformers.AttentionInterface.register("layout", torch.compiler.disable(attend_with_layout))
        self.config, self.default_attention = lm.get_decoder().config, lm.get_decoder().config._attn_implementation
        lm.get_decoder().set_attn_implementation("layout")
        self.lm, self.plan, self.vocab_size = lm.eval(), plan, plan.chat.vocab_size
        self.stop_tokens, self.decode_text = plan.chat.stop_tokens, plan.chat.decode_response
        self.micro_batch_tokens, self.cache_tokens = plan.budget.micro_batch_tokens, plan.budget.cache_tokens
        self.max_num_seqs = plan.budget.logit_rows

    @contextmanager
    def use_default_attention(self) -> Iterator[None]:
        """Inside this block, `lm` is an ordinary, uncompiled transformers model."""
        self.lm.get_decoder().set_attn_implementation(self.default_attention)
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.lm.get_decoder().set_attn_implementation("layout")

    def forward(self, layout: Layout, head: Callable[[Tensor], Tensor] = lambda hidden: hidden) -> Tensor:
        """Apply `head` to the final hidden states that predict response tokens, [T, hidden_size].

        FSDP gathers the output layer only for the duration of this call, so a head that uses it must run here.
        """
        inputs = {"input_ids": layout.ids[None], "position_ids": layout.positions[None], "use_cache": False}
        layout.windows = get_windows(self.config)
        hidden = self.lm.get_decoder()(**inputs, layout=layout)[0].squeeze(0)
        return head(hidden if layout.output_indices is None else hidden.index_select(0, layout.output_indices))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, V], without the rows that pad the output layer beyond the tokenizer."""
        return self.finish_logits(self.lm.get_output_embeddings()(hidden))

    def finish_logits(self, outputs: Tensor) -> Tensor:
        logits = transform_logits(outputs, self.config)
        return logits[:, : self.vocab_size] if logits.shape[-1] > self.vocab_size else logits

    def create_decoder(self, responses: list[Response], max_new_tokens: int) -> Scheduler:
        cache = FlashCache(self, max_new_tokens) if self.plan.flash else PlainCache(self, responses, max_new_tokens)
        return Scheduler(self, cache, responses, max_new_tokens)

    def split_micro_batches(self, responses: list[Response]) -> list[list[Response]]:
        return fsdp.pad_micro_batches(split_by_tokens(responses, self.micro_batch_tokens), self)

    def score_tokens(self, micro_batch: list[Response], score_fn: ScoreFunction, temperature: float) -> Tensor:
        def score_outputs(outputs: Tensor, tokens: Tensor) -> Tensor:
            return score_fn(apply_temperature(self.finish_logits(outputs), temperature), tokens)

        batch = PackedBatch(micro_batch, self.device, self.plan.flash)
        return pad_token_values(self(batch, partial(self.score_in_chunks, batch, score_outputs)), micro_batch)

    def score_in_chunks(self, batch: PackedBatch, score_fn: ScoreFunction, hidden: Tensor) -> Tensor:
        """A micro-batch's float32 logits do not fit in memory, so the backward pass recomputes each chunk's.

        It starts from the logits in the compute dtype if those fit, and otherwise from the hidden states.
        """

        def score_hidden(chunk: Tensor, tokens: Tensor) -> Tensor:
            return score_fn(output_layer(chunk), tokens)

        budget, lengths, output_layer = self.plan.budget, batch.key_lengths, self.lm.get_output_embeddings()
        chunks = list(zip(hidden.split(budget.logit_rows), batch.targets.split(budget.logit_rows), strict=True))
        if len(chunks) == 1 or not hidden.requires_grad:
            scores = [score_hidden(chunk, tokens) for chunk, tokens in chunks]
        elif budget.can_save_logits(len(hidden), len(batch.ids), max(lengths), sum(lengths)):
            scores = [checkpoint(score_fn, output_layer(x), tokens, use_reentrant=False) for x, tokens in chunks]
        else:
            scores = [checkpoint(score_hidden, chunk, tokens, use_reentrant=False) for chunk, tokens in chunks]
        return torch.cat(scores)
