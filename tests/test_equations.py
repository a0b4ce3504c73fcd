"""Each equation against its closed-form value."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import rewards
from corewarding_ii import ema_update, ema_weight
from grpo import compute_learning_rate, group_advantages, grpo_loss, kl_estimate, loss_weights
from plumbing.flags import Config
from rewards import majority_vote, match_reward, negative_entropy, self_certainty
from scoring import average_scores, pass_at_k


def test_match_reward():
    answers = [["0.5", r"\frac12", "2", None], [None, None, "1", ""]]
    assert match_reward(answers, ["1/2", None]).tolist() == [[1, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("answers", "vote"),
    [(["3", "0.5", "3", "1/2", r"\frac12"], "0.5"), (["7", "8", "8", "7"], "7"), ([None, None, "", "", "4"], "4"),
     ([None, ""], None)],
)  # fmt: skip
def test_majority_vote(answers, vote):
    assert majority_vote(answers) == vote


def test_group_advantages():
    assert group_advantages(torch.tensor([[1.0, 0, 0, 0]]))[0].tolist() == approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@given(st.floats(-100, 100), st.integers(2, 17))
def test_equal_rewards_give_zero_advantage(reward, size):
    assert not group_advantages(torch.full((2, size), reward)).any()


def test_kl_estimate_is_unbiased():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    estimates = kl_estimate(policy.log(), reference.log())
    assert estimates[1].item() == approx(1.5 - math.log(1.5) - 1, abs=1e-6)
    assert (policy @ estimates).item() == approx((policy @ (policy / reference).log()).item())


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1, 2, -2, -2), (1.5, 2, -2.4, 0), (1.5, -2, 3, 3), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0)],
)
def test_clipped_loss_and_gradient(ratio, advantage, loss, gradient):
    logp = torch.tensor(-3.0, requires_grad=True)
    actual = grpo_loss(logp, logp.detach() - math.log(ratio), logp.detach() + 1, torch.tensor(advantage), 0.1, 0.2)
    actual.backward()
    assert actual.item() == approx(loss + 0.1 * (math.e - 2))
    assert logp.grad.item() == approx(gradient + 0.1 * (1 - math.e))


@given(st.lists(st.floats(-200, 0), min_size=3, max_size=3), st.floats(-3, 3))
def test_extreme_log_ratios_give_finite_gradients(logps, advantage):
    logp, old, reference = (torch.tensor(value, requires_grad=True) for value in logps)
    grpo_loss(logp, old, reference, torch.tensor(advantage), 0.005, 0.2).backward()
    assert logp.grad.isfinite() and kl_estimate(logp, reference) >= -1e-7


def test_loss_weights_are_normalized_per_view():
    lengths = torch.tensor([[1, 4], [2, 8]])
    assert loss_weights(lengths, "response").flatten().tolist() == approx([1 / 2, 1 / 8, 1 / 4, 1 / 16])
    assert loss_weights(lengths, "token").flatten().tolist() == approx([1 / 5, 1 / 5, 1 / 10, 1 / 10])


def test_confidence_rewards():
    logits = torch.tensor([[0.5, 0.25, 0.25]]).log() + 7
    assert negative_entropy(logits).item() == approx(-1.5 * math.log(2))
    assert self_certainty(logits).item() == approx(5 / 3 * math.log(2), abs=1e-5)


def test_ema_decay_schedule():
    assert [ema_weight(k, 6, 0.99, 0.9999) for k in (0, 2, 6)] == approx([0.99, 0.9999 - 0.0099 * 0.75, 0.9999])


@pytest.mark.parametrize("alpha", [0, 0.999, 1])
def test_ema_matches_closed_form(alpha):
    teacher, policy = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    expected = alpha**100 * teacher.weight + (1 - alpha**100) * policy.weight
    for _ in range(100):
        ema_update(teacher, policy, alpha)
    torch.testing.assert_close(teacher.weight, expected, atol=2e-6 if 0 < alpha < 1 else 0, rtol=0)


def test_learning_rate_schedule():
    learning_rates = [compute_learning_rate(k, Config(steps=20, lr=1)) for k in (1, 2, 3, 12, 20)]
    assert learning_rates == approx([0.5, 1, 1, 0.5, (1 - math.cos(math.pi / 18)) / 2])


def test_scores_exclude_unlabelled_questions():
    assert pass_at_k(4, 1, 2) == approx(1 / 2) and pass_at_k(4, 3, 2) == 1
    scores = average_scores([["1", "2", "2", None], ["5", "5.0", "5", "6"], ["9"] * 4], ["1", "5", None])
    assert (scores["avg@4"], scores["avg@4_stderr"], scores["maj@4"]) == approx((0.5, 0.25, 0.5))
    assert (scores["pass@2"], scores["pass@4"], scores["unanswered"]) == approx((0.75, 1, 1 / 12))


def test_control_rewards():
    assert rewards.format_reward([["1", None], ["no", "0"]]).tolist() == [[1, 0], [1, 1]]
    torch.manual_seed(0)
    samples = rewards.random_reward([["1", None]] * 500)
    assert set(samples.flatten().tolist()) == {0, 1} and (samples.mean(0) - 0.5).abs().max() < 0.07
    assert 0.43 < (samples[:, 0] == samples[:, 1]).float().mean() < 0.57
