"""fsdp.py without the trainer. As a script, this is one of the two ranks."""

import sys

import torch
import torch.distributed as dist
from conftest import backpropagate_logprobs, load_hf_model, run_subprocess

import fsdp
from rollouts import Response
from stock import Model


def test_sharded_gradient_matches_unsharded(random_model):
    assert run_subprocess(__file__, random_model, ranks=2).stdout.count("checked") == 2


def backpropagate_with_bias(model, responses, with_bias):
    """Use `bias` only if `with_bias`, like an MoE expert that only some tokens are routed to."""
    layer = model.lm.model.layers[0].mlp
    with layer.register_forward_hook(lambda mlp, _, output: output + mlp.bias if with_bias else output):
        backpropagate_logprobs(model, responses, 1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    assert fsdp.merge_partitions(fsdp.partition_by_rank(list("abcde"))) == list("abcde")
    assert fsdp.compute_global_mean(torch.tensor(fsdp.partition_by_rank([1.0, 8.0, 3.0]))) == 4
    fsdp.seed_rank(0)
    assert len(set(fsdp.all_gather(torch.rand(()).item()))) == 2

    sharded, unsharded = Model(load_hf_model(sys.argv[1])), Model(load_hf_model(sys.argv[1]))
    for model in (sharded, unsharded):
        model.lm.model.layers[0].mlp.bias = torch.nn.Parameter(torch.zeros(32))
    fsdp.shard_model(sharded, torch.device("cpu"), torch.float32)
    responses = [Response([1, 4], [5, 6, 2]), Response([1, 7, 8], [2])]
    backpropagate_with_bias(sharded, fsdp.partition_by_rank(responses), with_bias=fsdp.get_rank() == 0)
    for response, with_bias in zip(responses, (True, False), strict=True):
        backpropagate_with_bias(unsharded, [response], with_bias)
    for actual, expected in zip(sharded.parameters(), unsharded.parameters(), strict=True):
        assert actual.to_local().numel() == expected.numel() / 2
        torch.testing.assert_close(fsdp.gather_full_tensor(actual.grad), expected.grad / 2, atol=1e-5, rtol=1e-4)
    print("checked")
    from plumbing.distributed import destroy_process_group

    destroy_process_group()
