"""What the sampler returns. A response is one rollout, and a group is the G responses to one prompt."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Response:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # including the stop token, if one was sampled
    finished: bool = False
    stopped: bool = False  # by a stop token; otherwise it was truncated at max_new_tokens
    text: str = ""
    answer: str | None = None  # by default, the content of the last \boxed{}
    logprobs: list[float] = field(default_factory=list)  # of `tokens`, under the distribution that sampled them

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)


class Groups(list[list[Response]]):
    """G responses to each of B prompts."""

    @property
    def rows(self) -> list[Response]:
        """All B * G responses, group by group."""
        return [response for group in self for response in group]

    @property
    def answers(self) -> list[list[str | None]]:
        return [[response.answer for response in group] for group in self]

    @property
    def lengths(self) -> Tensor:
        """The number of sampled tokens in each response: [B * G]."""
        return torch.tensor([len(response.tokens) for response in self.rows], dtype=torch.long)

    def mean_over_tokens(self, values: Tensor) -> Tensor:
        """[T] -> [B, G]."""
        per_response = iter(values.cpu().split(self.lengths.tolist()))
        return torch.tensor([[next(per_response).mean() for _ in group] for group in self])


def build_response_mask(responses: list[Response], device: torch.device) -> Tensor:
    """True at response tokens and False at right padding: [N, L], where L is the longest response's length."""
    lengths = [len(response.tokens) for response in responses]
    return (torch.arange(max(lengths, default=1)) < torch.tensor(lengths)[:, None]).to(device)


def pad_token_values(values: Tensor, responses: list[Response]) -> Tensor:
    """Arrange one value for each token as one row for each response, right-padded with 0. [T] -> [N, L]."""
    mask = build_response_mask(responses, values.device)
    padded = values.new_zeros(*mask.shape, *values.shape[1:])  # a value may be a vector, such as a token's logits
    return padded.masked_scatter(mask.view(*mask.shape, *[1] * (values.ndim - 1)), values)
