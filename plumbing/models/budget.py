"""The memory budget: the bytes that each rank needs, and the batch and cache sizes that fit in what it has.

`python -m benchmarks.memory` checks it against the tensors of a real update.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from plumbing.errors import InputError
from plumbing.models.dimensions import Dimensions

GB = 10**9
USABLE_FRACTION = 0.9  # the rest is for fragmentation
LOGIT_BYTES = 22  # a logit, its float32 copies in the softmax, and their gradients
MIN_LOGIT_ROWS = 16
MAX_CPU_CACHE_BYTES = 2 * GB  # a larger KV cache is no faster on a CPU


@dataclass
class Budget:
    dims: Dimensions
    memory: float  # the bytes that one rank has for tensors
    gpu: bool
    value_bytes: int  # of the compute dtype
    stock: bool  # the engine
    flash: bool
    prompt_tokens: int  # of the longest prompt
    new_tokens: int
    training: bool
    lora_rank: int = 0
    reference: bool = True
    world_size: int = 0  # 0 without torchrun
    micro_batch_tokens: int = 0
    logit_rows: int = 0  # rows of logits that are computed at once

    @property
    def usable_bytes(self) -> float:
        return USABLE_FRACTION * self.memory

    @property
    def max_length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def sharded(self) -> bool:
        return self.training and self.world_size > 0 and not self.lora_rank

    @property
    def trained_parameters(self) -> int:
        return self.lora_rank * self.dims.lora_parameters_per_rank or self.dims.parameter_count

    @property
    def state_bytes(self) -> float:
        """Persistent: float32 weights, two moments and the teacher; and the LoRA base or the replica."""
        model = self.dims.parameter_count * self.value_bytes
        if not self.training:
            return model
        trained = (12 + 4 * self.reference) * self.trained_parameters / (self.world_size if self.sharded else 1)
        return trained + (model if self.lora_rank or self.sharded or self.value_bytes < 4 else 0)

    def compute_layer_bytes(self, tokens: int, max_length: int, keys: int = 0) -> float:
        """The activations that one layer saves for the backward pass. Its norms save float32 copies."""
        dims = self.dims
        attention = (dims.head_count + dims.kv_head_count) * dims.head_dim
        values = 4 * dims.hidden_size + 4 * attention + 4 * dims.intermediate_size
        if self.flash:  # each response has a copy of its prompt's keys and values
            values += dims.kv_size * max(tokens, keys) // tokens
        else:  # the attention weights, and each query block's keys and values
            values += (dims.head_count + 2 * dims.kv_head_count) * max_length
        return tokens * (values * self.value_bytes + 4 * (2 * dims.hidden_size + attention))

    def compute_update_bytes(self, tokens: int, max_length: int, saved_layers: int = 0, keys: int = 0) -> float:
        """The peak of a micro-batch. `saved_layers` save their activations, and the others are checkpointed."""
        dims, value_bytes, layer = self.dims, self.value_bytes, self.compute_layer_bytes(tokens, max_length, keys)
        rows = min(tokens, max(self.new_tokens, self.micro_batch_tokens)) if self.stock else self.logit_rows
        activations = saved_layers * layer + tokens * (dims.layer_count + 6) * dims.hidden_size * value_bytes
        logits = rows * dims.vocab_size * (LOGIT_BYTES + 2 * value_bytes * self.stock)
        transient = max(logits, layer * (0.5 + (saved_layers < dims.layer_count)))
        gradients = 4 * self.trained_parameters / (self.world_size if self.sharded else 1)
        # A weight's new gradient, and its sum over the chunks of logits, before they are accumulated.
        new_gradient = 0 if self.lora_rank else 2 * value_bytes * dims.largest_tensor
        if self.sharded:  # gathered weights, their gradients, and float32 copies of those for the reduce-scatter
            outside, layers = value_bytes * dims.outside_layers, (4 * value_bytes + 8) * dims.largest_layer
            in_backward = activations + transient + outside + new_gradient + layers
            in_last_reduce = 2 * outside + 4 * dims.outside_layers * (1 + 1 / self.world_size)
            return self.state_bytes + gradients + max(in_backward, in_last_reduce)
        return self.state_bytes + gradients + activations + transient + new_gradient

    def count_saved_layers(self, tokens: int, max_length: int, keys: int = 0) -> int:
        counts = range(self.dims.layer_count, 0, -1)
        return next(
            (n for n in counts if self.compute_update_bytes(tokens, max_length, n, keys) <= self.usable_bytes), 0
        )

    def can_save_logits(self, rows: int, tokens: int, max_length: int, keys: int) -> bool:
        """Whether `rows` of logits fit in the compute dtype, in the memory that the saved layers leave."""
        peak = self.compute_update_bytes(tokens, max_length, self.count_saved_layers(tokens, max_length, keys), keys)
        return peak + rows * self.dims.vocab_size * self.value_bytes <= self.usable_bytes

    @property
    def cache_token_bytes(self) -> int:
        """The stock engine prefills all its prompts at once, so there a cached token also has activations."""
        activations = 4 * self.dims.hidden_size + 3 * self.dims.intermediate_size
        return (self.dims.layer_count * self.dims.kv_size + activations * self.stock) * self.value_bytes

    @property
    def sampling_bytes(self) -> float:
        """Without the KV cache: the state, and the largest of a prefill, the logits, and a gathered weight."""
        prefill = self.compute_layer_bytes(max(self.micro_batch_tokens, self.max_length), 0)
        prefill += self.compute_layer_bytes(128, self.max_length)
        logits = self.logit_rows * self.dims.vocab_size * LOGIT_BYTES
        return self.state_bytes + max(prefill, logits, 2 * self.value_bytes * self.dims.largest_tensor * self.sharded)

    @property
    def free_sampling_bytes(self) -> float:
        return self.usable_bytes - self.sampling_bytes

    @property
    def cache_tokens(self) -> int:
        available = 0.9 * self.free_sampling_bytes  # moving rows within the cache needs a temporary copy
        return int((available if self.gpu else min(available, MAX_CPU_CACHE_BYTES)) // self.cache_token_bytes)

    @property
    def required_bytes(self) -> float:
        """With one response in the KV cache, and every layer checkpointed."""
        tokens = max(self.micro_batch_tokens, self.max_length)
        update = self.compute_update_bytes(tokens, self.max_length) if self.training else 0
        return max(update, self.sampling_bytes + self.max_length * self.cache_token_bytes)

    def minimize_sizes(self) -> "Budget":
        return replace(self, micro_batch_tokens=1, logit_rows=min(self.logit_rows, MIN_LOGIT_ROWS))

    def fit_sizes(self) -> "Budget | None":
        """Halve the micro-batch and the logit rows until they take at most half of the spare memory."""
        minimum = self.minimize_sizes()
        if minimum.required_bytes > self.usable_bytes:
            return None
        budget = self
        while budget.required_bytes > (minimum.required_bytes + self.usable_bytes) / 2:
            tokens, rows = max(1, budget.micro_batch_tokens // 2), max(minimum.logit_rows, budget.logit_rows // 2)
            candidates = replace(budget, micro_batch_tokens=tokens), replace(budget, logit_rows=rows)
            best = min(candidates, key=lambda each: each.required_bytes)
            helps = best.required_bytes < budget.required_bytes
            budget = best if helps else replace(budget, micro_batch_tokens=tokens, logit_rows=rows)
        return budget

    def suggest_remedies(self) -> Iterator[str]:
        """Each of these changes is sufficient by itself."""
        if self.training and self.dims.lora_parameters_per_rank:
            for rank in [rank for rank in (16, 4) if replace(self, lora_rank=rank).fit_sizes()][:1]:
                yield f"--lora-rank {rank}"
        if replace(self, value_bytes=2).fit_sizes():
            yield "--dtype bfloat16"
        for tokens in [2**n for n in range(16, 6, -1) if replace(self, new_tokens=2**n).fit_sizes()][:1]:
            yield f"--max-new-tokens {tokens}"
        for world_size in [n for n in range(2, 65) if self.gpu and replace(self, world_size=n).fit_sizes()][:1]:
            yield f"{world_size} GPUs of this size under torchrun"

    def require_fit(self) -> "Budget":
        if budget := self.fit_sizes():
            return budget
        required = self.minimize_sizes().required_bytes / USABLE_FRACTION
        raise InputError(
            f"{self.dims.parameter_count / 1e9:.2f}B parameters, with responses of {self.new_tokens} tokens, need "
            f"{required / GB:.1f} GB {'on each GPU' if self.gpu else 'in each process'}, where "
            f"{self.memory / GB:.1f} GB is free; use {', or '.join([*self.suggest_remedies(), 'a smaller --model'])}"
        )
