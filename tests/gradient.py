"""The unclipped gradient of one update on fixed responses. Under torchrun, this saves it for the calling test."""

import sys
from types import SimpleNamespace

import torch

import fsdp
import grpo
from plumbing import distributed
from plumbing.flags import Config
from plumbing.models import loading, plans
from rollouts import Groups, Response

PROMPTS = [[1, 4, 2, 5], [1, 4, 2, 6, 7, 2, 9] * 3, [1], [1, 4, 8]]  # two questions, each in two views
LENGTHS = [[1, 2, 3], [300, 40, 1], [2, 2, 9], [70, 5, 1]]
GROUPS = [
    [Response(p, [3 + (5 * j + n) % 15 for j in range(n - 1)] + [2]) for n in lengths]
    for p, lengths in zip(PROMPTS, LENGTHS, strict=True)
]
ADVANTAGES = torch.tensor([[1.0, -0.3, -0.7], [0.5, 0.5, -1.0], [0.0, 2.0, -2.0], [-1.0, 0.2, 0.8]])


def make_run(directory, **flags):
    """The reference is 0.9 times the policy, so that the KL term has a gradient."""
    cfg = Config(**{"dtype": "float32", "temperature": 0.7, "kl_weight": 0.3, "max_grad_norm": 1e9} | flags)
    device = distributed.init_device("cpu")
    plan = plans.make_plan(cfg, *plans.inspect_model(str(directory), []), device, training=True)
    policy, reference = loading.load_for_training(str(directory), plan)
    for weight in reference.parameters():
        weight.mul_(0.9)
    return SimpleNamespace(cfg=cfg, policy=policy, reference=reference, optimizer=grpo.create_optimizer(policy, cfg))


def run_update(run, **options):
    """Run grpo_update. Return the gradient at the optimizer step, and the update's statistics."""
    gradient, indices = {}, fsdp.partition_by_rank([0, 1]) + fsdp.partition_by_rank([2, 3])
    parameters = list(run.policy.lm.named_parameters())
    hook = run.optimizer.register_step_pre_hook(
        lambda *_: gradient.update(
            {n: fsdp.gather_full_tensor(w.grad).clone() for n, w in parameters if w.grad is not None}
        )
    )
    stats = grpo.grpo_update(run, Groups(GROUPS[i] for i in indices), ADVANTAGES[indices], views=2, **options)
    hook.remove()
    return gradient, stats


if __name__ == "__main__":
    cases = {"response": {}, "token": {"loss_mean": "token"}, "bfloat16": {"dtype": "bfloat16"}}
    if "--adapters" in sys.argv:
        jobs = {engine: (sys.argv[1], {"engine": engine, "lora_rank": 2}) for engine in ("packed", "stock")}
    elif sys.argv[3:]:  # a directory of models, then their names
        jobs = {name: (f"{sys.argv[1]}/{name}", {}) for name in sys.argv[3:]}
    else:
        jobs = {name: (sys.argv[1], flags) for name, flags in cases.items()}
        jobs["stock"] = sys.argv[1], {"engine": "stock"}
    results = {
        name: run_update(make_run(directory, micro_batch_tokens=50, **flags))[0]
        for name, (directory, flags) in jobs.items()
    }
    if fsdp.get_rank() == 0:
        torch.save(results, sys.argv[2])
