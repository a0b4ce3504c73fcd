"""Planted faults in the packed engine: the check at the start finds them, and so does sampler_logprob_error."""

import functools

import pytest
import torch
from conftest import load_model, read_metrics, run_main, run_subprocess, save_model
from gradient import GROUPS, make_run
from test_flash_path import mock_flash  # noqa: F401
from test_sampling import PROMPTS

import fsdp
import grpo
from plumbing.errors import InputError
from plumbing.models import loading
from plumbing.packed import features, graphs, model, onednn, plain_cache
from rollouts import Groups
from sampling import sample

PREPACKED_SHAPE = {"hidden_size": 320, "intermediate_size": 320, "initializer_range": 0.05}


def shift_positions(monkeypatch, step_class=plain_cache.PlainStep):
    initialize = step_class.__init__

    def initialize_shifted(step, *args):
        initialize(step, *args)
        step.positions = step.positions + 1

    monkeypatch.setattr(step_class, "__init__", initialize_shifted)


def swap_cache_rows(monkeypatch):
    assign_slots = plain_cache.PlainCache.assign_slots

    def assign_swapped(cache, running, admitted):
        assign_slots(cache, running, admitted)
        if len(running) > 1:
            first, last = running[0], running[-1]
            cache.slots[first], cache.slots[last] = cache.slots[last], cache.slots[first]

    monkeypatch.setattr(plain_cache.PlainCache, "assign_slots", assign_swapped)


def reuse_prepacked_weights(monkeypatch):
    """Each layer samples with the weights of the first layer of its shape that was ever prepacked."""
    prepack_layer, copies = onednn.prepack_layer, {}
    monkeypatch.setattr(onednn, "prepack_layer", lambda x: copies.setdefault(x.weight.shape, prepack_layer(x)))


FAULTS = [shift_positions, swap_cache_rows, reuse_prepacked_weights]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), **PREPACKED_SHAPE)


def skip_without_prepacking(fault):
    if fault is reuse_prepacked_weights and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("weights are prepacked only on x86")


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_falls_back_to_stock_or_stops_the_packed_engine(wide_model, monkeypatch, capsys, fault):
    skip_without_prepacking(fault)
    fault(monkeypatch)
    assert make_run(wide_model).policy.plan.engine == "stock"
    assert "Falling back to the stock engine" in (output := capsys.readouterr().out) and "decoding logits" in output
    with pytest.raises(InputError, match="fails its check.*--engine stock"):
        load_model(wide_model, engine="packed")


def test_shifted_positions_exceed_the_bfloat16_tolerance(random_model, monkeypatch):
    assert load_model(random_model, dtype="bfloat16")[0].plan.engine == "packed"
    shift_positions(monkeypatch)
    assert load_model(random_model, dtype="bfloat16")[0].plan.engine == "stock"


@pytest.mark.usefixtures("mock_flash")
@pytest.mark.parametrize("raises", [False, True])
def test_fault_in_the_flash_path_falls_back_to_plain_attention(random_model, monkeypatch, raises):
    assert load_model(random_model)[0].plan.flash
    if raises:
        monkeypatch.setattr(graphs.GraphRunner, "capture_graph", lambda *_: 1 / 0)
    else:
        shift_positions(monkeypatch, graphs.FlashStep)
    plan = load_model(random_model)[0].plan
    assert (plan.engine, plan.flash) == ("packed", False)


def test_check_covers_a_window_longer_than_its_prompts(tmp_path, monkeypatch):
    save_model(tmp_path, "mistral", sliding_window=1000)
    policy = load_model(tmp_path)[0]
    assert policy.plan.engine == "packed" and features.get_windows(policy.lm.config) == [1000, 1000]
    monkeypatch.setattr(model, "get_windows", lambda config: [None, None])
    assert load_model(tmp_path)[0].plan.engine == "stock"


def test_one_ranks_fault_makes_every_rank_fall_back(random_model):
    assert run_subprocess(__file__, random_model, ranks=2).stdout.count("uses stock") == 2


def compute_sampler_error(run):
    run.policy.engine.max_num_seqs = 6  # so that rows move
    torch.manual_seed(0)
    y = sample(run.policy, PROMPTS, 3, run.cfg)
    return grpo.grpo_update(run, y, torch.randn(len(y), 3))["sampler_logprob_error"]


@pytest.mark.parametrize("fault", FAULTS)
def test_sampler_error_reveals_a_fault_that_begins_after_the_check(wide_model, monkeypatch, fault):
    skip_without_prepacking(fault)
    run = make_run(wide_model, max_new_tokens=40)
    assert compute_sampler_error(run) < 1e-4
    fault(monkeypatch)
    assert compute_sampler_error(run) > 0.01


def test_stale_weights_are_reported_once_and_do_not_stop_the_run(
    wide_model, small_run_flags, tmp_path, monkeypatch, capsys
):
    skip_without_prepacking(reuse_prepacked_weights)
    monkeypatch.setattr(onednn, "prepack_layer", functools.cache(onednn.prepack_layer))  # never refreshed
    run_main("grpo", *small_run_flags, "--reward", "entropy", "--model", wide_model, "--lr", 0.01, "--out", tmp_path)
    first, *later = (row["sampler_logprob_error"] for row in read_metrics(tmp_path)[1:])
    assert first < 1e-4 and min(later) > 0.001 and capsys.readouterr().out.count("try --engine stock") == 1


def test_built_and_cut_responses_are_left_out_of_the_sampler_error(random_model):
    run = make_run(random_model, max_new_tokens=12)
    run.policy.stop_tokens = set()
    y = Groups([*sample(run.policy, PROMPTS[:1], 3, run.cfg), GROUPS[0]])
    y[0][0].tokens = y[0][0].tokens[:5]
    assert grpo.grpo_update(run, y, torch.randn(2, 3))["sampler_logprob_error"] < 1e-4


if __name__ == "__main__":
    import sys

    loading.find_parity_fault = lambda m: "a fault" * (fsdp.get_rank() == 1 and m.plan.engine == "packed")
    print("uses " + make_run(sys.argv[1]).policy.plan.engine)
