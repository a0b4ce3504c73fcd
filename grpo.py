"""GRPO (group relative policy optimization): advantages (Eq. 3), the clipped loss (Eq. 4), the KL estimator (Eq. 5),
the optimizer and the update.

As a script it trains the paper's four baselines, and two controls:

    python grpo.py --reward gold|majority|entropy|certainty|format|random [--model NAME] [--data FILE]

The paper prints Eq. 5's first ratio inverted. This is the standard estimator, k3, which is never negative.
"""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

import fsdp
from engine import Engine, ScoreFunction
from engine import token_logprobs as token_logprobs  # scripts import it from here
from rewards import format_reward, majority_vote, match_reward, negative_entropy, random_reward, self_certainty
from rollouts import Groups, Response, build_response_mask
from sampling import sample
from scoring import validate

# (logp, old_logp, ref_logp, advantage, mask) -> each token's loss. All are [N, L] except `advantage`, which is [N, 1].
# It gets N whole responses (under FSDP, possibly none), and must add any KL term itself.
LossFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class TrainingState(Protocol):
    """What the update needs. A `Run` is one, and so is any object with these attributes."""

    cfg: Any  # temperature, kl_weight, clip, loss_mean, updates_per_batch and max_grad_norm
    optimizer: torch.optim.Optimizer

    @property
    def policy(self) -> Engine: ...

    @property
    def reference(self) -> Engine: ...


def group_advantages(rewards: Tensor) -> Tensor:
    """Eq. 3: each reward, standardized within its group. [B, G] -> [B, G]."""
    if rewards.shape[-1] < 2:  # nothing to compare, as on a rank with no questions
        return torch.zeros_like(rewards)
    # Make equal rewards exactly 0 first. Otherwise, dividing by 1e-6 would amplify the rounding error of their mean.
    rewards = rewards - rewards[:, :1]
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)


def kl_estimate(logp: Tensor, ref_logp: Tensor) -> Tensor:
    """Eq. 5: k3, an unbiased estimate of KL(policy || reference) from the sampled tokens alone. Elementwise."""
    d = (ref_logp - logp).clamp(-20, 20)  # before exp: clamping after it would leave 0 * inf in the gradient
    return d.exp() - d - 1


def grpo_loss(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, beta: float, eps: float) -> Tensor:
    """Minus Eq. 4's objective, for each token: PPO's clipped surrogate and a KL penalty. Elementwise."""
    ratio = (logp - old_logp).clamp(-20, 20).exp()  # the importance ratio, pi / pi_old
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage)
    return beta * kl_estimate(logp, ref_logp) - surrogate


def loss_weights(lengths: Tensor, loss_mean: str) -> Tensor:
    """The weight of each token of a response, such that a weighted sum is each view's mean. [views, responses].

    A view is one paraphrase of the questions: I and III have two, and the other methods one.
    Eq. 4's weight is 1 / (responses * this response's length); the authors' code has 1 / (all their tokens).
    """
    weights = 1 / lengths if loss_mean == "response" else torch.ones(lengths.shape)
    count = (weights * lengths).sum(1, keepdim=True)  # of responses, or of tokens
    # Gradients are averaged over the ranks. Dividing by the average count makes that average the global mean, even
    # where the ranks have unequal counts.
    return weights / fsdp.all_reduce_mean(count)


def create_optimizer(policy: Engine, cfg: Any) -> torch.optim.Optimizer:
    """A `Run` calls this at its start, and `compute_learning_rate` before each step."""
    return torch.optim.AdamW(policy.parameters(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)


def compute_learning_rate(k: int, cfg: Any) -> float:
    """At step k of 1 to K: a linear warm-up over a tenth of the steps, and then cosine decay. It is never 0."""
    warmup_steps = cfg.steps // 10
    if cfg.lr_schedule == "constant":
        return cfg.lr
    if k <= warmup_steps:
        return cfg.lr * k / warmup_steps
    return cfg.lr * (1 + math.cos(math.pi * (k - 1 - warmup_steps) / (cfg.steps - warmup_steps))) / 2


def step_optimizer(policy: Engine, optimizer: torch.optim.Optimizer, max_grad_norm: float) -> float:
    """Clip the gradient, step, and return its norm. A non-finite gradient changes neither weights nor Adam's state."""
    grad_norm = fsdp.gather_full_tensor(torch.nn.utils.clip_grad_norm_(policy.parameters(), max_grad_norm))
    if grad_norm.isfinite():
        optimizer.step()
    optimizer.zero_grad()
    return grad_norm.item()


def grpo_update(
    run: TrainingState,
    y: Groups,
    advantages: Tensor,
    views: int = 1,
    loss_fn: LossFunction | None = None,
    weights: Tensor | None = None,
) -> dict[str, float]:
    """Minimize the sum of weights * loss_fn(...) over the tokens of `y`, and return the update's metrics.

    Both default to Eq. 4; examples/loss_variants.py has others. `weights` is [B, G]: all the tokens of a response
    share its weight, and 0 masks it. With two views, the default sums the means of the two halves of `y`.
    """
    cfg, policy = run.cfg, run.policy
    if weights is None:
        weights = loss_weights(y.lengths.view(views, len(y.rows) // views), cfg.loss_mean)
    responses, advantages, weights = y.rows, advantages.flatten().cpu(), weights.flatten().cpu()  # [B * G]

    # Eq. 4 without its KL term needs no reference, and no response whose advantage is 0.
    skip_kl = loss_fn is None and cfg.kl_weight == 0
    reference = None if skip_kl else run.reference
    needed = (weights != 0) & (advantages != 0) if skip_kl else weights != 0
    micro_batches = policy.split_micro_batches([each for each, keep in zip(responses, needed, strict=True) if keep])
    sizes = [len(micro_batch) for micro_batch in micro_batches]
    advantage, weight = (x[needed, None].to(policy.device).split(sizes) for x in (advantages, weights))  # [N, 1] each
    mask = [build_response_mask(micro_batch, policy.device).float() for micro_batch in micro_batches]  # [N, L] each
    with torch.no_grad():
        ref_logp = [
            reference.compute_logprobs(micro_batch, cfg.temperature) if reference else torch.zeros_like(mask[i])
            for i, micro_batch in enumerate(micro_batches)
        ]

    old_logp, last_logp = {}, {}
    for update in range(cfg.updates_per_batch):
        # The gradients of the micro-batches add up to that of the whole batch.
        for i, micro_batch in enumerate(micro_batches):
            logp = policy.compute_logprobs(micro_batch, cfg.temperature)  # [N, L]
            last_logp[i] = logp.detach()
            if update == 0:  # the policy is still pi_old: the ratio is 1, but it has a gradient through logp
                old_logp[i] = logp.detach()
            if loss_fn is None:
                losses = grpo_loss(logp, old_logp[i], ref_logp[i], advantage[i], cfg.kl_weight, cfg.clip)
            else:
                losses = loss_fn(logp, old_logp[i], ref_logp[i], advantage[i], mask[i])
            (weight[i] * losses * mask[i]).sum().backward()
        fsdp.average_gradients(policy)  # over the ranks, unless FSDP has done so in backward
        grad_norm = step_optimizer(policy, run.optimizer, cfg.max_grad_norm)

    old, last, ref = (remove_padding(each, mask) for each in (old_logp.values(), last_logp.values(), ref_logp))  # [T]
    is_clipped = ((last - old).exp() - 1).abs() > cfg.clip
    return {
        "kl": torch.nan if skip_kl else fsdp.compute_global_mean(kl_estimate(old, ref)),
        "entropy": fsdp.compute_global_mean(-old),  # -log pi of a sampled token estimates the entropy
        "clipped": torch.nan if loss_fn else fsdp.compute_global_mean(is_clipped),  # another loss has its own range
        "grad_norm": grad_norm,
        "sampler_logprob_error": compute_sampler_error(chain(*micro_batches), old),
    }


def compute_sampler_error(responses: Iterable[Response], logp: Tensor) -> float:
    """The mean absolute difference between the sampler's log-probs and the trainer's, `logp`. Ideally it is rounding.

    A response that a script has built or cut has no log-prob for each token, and is left out.
    """
    sampled = [r.logprobs if len(r.logprobs) == len(r.tokens) else [math.nan] * len(r.tokens) for r in responses]
    errors = (logp.new_tensor([*chain(*sampled)]) - logp).abs()
    return fsdp.compute_global_mean(errors[~errors.isnan()])


def remove_padding(padded: Iterable[Tensor], masks: list[Tensor]) -> Tensor:
    """Concatenate the micro-batches' values at their response tokens. [N, L] each -> [T]."""
    return torch.cat([values[mask == 1] for values, mask in zip(padded, masks, strict=True)])


@torch.no_grad()
def score_tokens(model: Engine, y: Groups, score: ScoreFunction, temperature: float) -> Tensor:
    """score(logits, tokens) for every token of every response, in order: [T]."""
    micro_batches = model.split_micro_batches(y.rows)
    scores = [model.score_tokens(micro_batch, score, temperature) for micro_batch in micro_batches]
    return remove_padding(scores, [build_response_mask(each, model.device) for each in micro_batches]).float()


def compute_confidence_reward(
    policy: Engine, y: Groups, confidence_fn: Callable[[Tensor], Tensor], temperature: float
) -> Tensor:
    """Each response's mean over its tokens of confidence_fn(logits): [B, G]."""
    scores = score_tokens(policy, y, lambda logits, _: confidence_fn(logits), temperature)  # [T]
    return y.mean_over_tokens(scores)


def main() -> None:
    from plumbing.flags import training_flags
    from plumbing.run import Run

    run = Run(training_flags("grpo", __doc__), validate)
    cfg, policy = run.cfg, run.policy
    for _, x in run.batches():
        y = sample(policy, x.original, cfg.group_size, cfg)  # [B, G]
        if cfg.reward in ("gold", "majority"):
            labels = run.gold_answers() if cfg.reward == "gold" else [majority_vote(a) for a in y.answers]
            rewards = match_reward(y.answers, labels)
        elif cfg.reward in ("format", "random"):
            labels = None
            rewards = format_reward(y.answers) if cfg.reward == "format" else random_reward(y.answers)
        else:
            labels = None
            confidence_fn = negative_entropy if cfg.reward == "entropy" else self_certainty
            rewards = compute_confidence_reward(policy, y, confidence_fn, cfg.temperature)
        stats = grpo_update(run, y, group_advantages(rewards))
        run.finish_step(y, labels, rewards, stats)


if __name__ == "__main__":
    main()
