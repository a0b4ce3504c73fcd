"""A decoding step on flash attention, captured as a CUDA graph: one launch for each token instead of hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

from plumbing.packed.attention import Layout, compute_flash_attention
from plumbing.packed.scheduler import Memory, PackedRunner


class FlashStep(Layout):
    """One decoding step. `inputs` is [3, rows]: each row's last token, its position, and where its slot starts."""

    output_indices = None

    def __init__(self, memory: Memory, inputs: Tensor, max_length: int):
        self.memory, self.max_length = memory, max_length
        self.ids, self.positions, starts = inputs
        self.slot_mapping = starts + self.positions
        self.used_keys = (self.positions + 1).int()
        queries = torch.arange(len(starts) + 1, device=inputs.device)
        self.starts = torch.stack([queries, torch.cat([starts, starts[-1:]])]).int()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        keys, values = self.memory[layer]
        keys.index_copy_(0, self.slot_mapping, k)
        values.index_copy_(0, self.slot_mapping, v)
        return compute_flash_attention(
            q, keys, values, self.starts, (1, self.max_length), scale, self.windows[layer], self.used_keys
        )


class GraphRunner:
    """One graph for each bucket of batch sizes. They hold the cache's address, so they are valid as long as it is."""

    def __init__(self, model: PackedRunner, memory: Memory, max_length: int):
        self.model, self.memory, self.max_length = model, memory, max_length
        self.captured: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self.pool: object = None
        self.stream = torch.cuda.Stream()  # graphs share their pool's memory only if they share a stream

    def compute_logits(self, ids: list[int], positions: list[int], starts: list[int]) -> Tensor:
        bucket = max(8, 1 << (len(ids) - 1).bit_length()) if len(ids) <= 128 else -(-len(ids) // 128) * 128
        padding = bucket - len(ids)  # these rows read and write the extra token at the cache's end
        inputs = torch.tensor(
            [ids + [0] * padding, positions + [0] * padding, starts + [len(self.memory[0][0]) - 1] * padding]
        )
        if bucket not in self.captured:
            static = inputs.to(self.model.plan.device)
            step = self.capture_graph(lambda: self.model(FlashStep(self.memory, static, self.max_length)))
            self.captured[bucket] = static, step
        static, step = self.captured[bucket]
        static.copy_(inputs, non_blocking=True)
        return self.model.compute_logits(step()[: len(ids)])  # outside the graphs, or each would hold logits

    def capture_graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self.stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiling and tuning cannot be captured; a step may be repeated, as it writes the same keys
            graph.capture_begin(self.pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            output = step()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.pool = graph.pool()

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph
