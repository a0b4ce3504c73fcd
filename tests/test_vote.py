"""The majority vote, checked against exhaustive search, and the shape of the rewards."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewards import format_reward, majority_vote, match_reward, random_reward, same_answer

# The answers on a line have one value, and differ in their units or in the text after a choice letter.
ANSWER_TABLE = r"""
5 | 5.0 | 5 apples | 5 minutes | 5 \text{ min} | 5 hours | \$5 | 5 cm | 5 \text{ cm}^2
5 | 5° | 5 degrees | 5^\circ \text{C} | 5 celsius | 5^\circ \text{F} | 5 kelvin | 5 degrees kelvin | 5 radians
2, 30 | 2 hours, 30 | 2, 30 minutes | 2 hours, 30 minutes | 30 minutes, 2 hours | 2 minutes, 30 hours | 2, 30 hours
(2, 30) | (2 hours, 30) | (2, 30 minutes) | (2 hours, 30 minutes) | (2 minutes, 30 hours) | x=2 hours, y=30 minutes
20, 68 | 20°, 68° | 20°\text{C}, 68° | 20°, 68°\text{F} | 20°\text{C}, 68°\text{F} | 20°\text{C}, 68°\text{C}
A | (A) | A) Smith | A. Smith | A. smith | A. Jones | A. 5 hours | A. 5 minutes | x = A | x = \text{A}
"""
ANSWER_FAMILIES = [line.split(" | ") for line in ANSWER_TABLE.strip().splitlines()]
GROUPS = st.sampled_from(ANSWER_FAMILIES).flatmap(
    lambda family: st.lists(st.sampled_from([*family, "7", "7.0", "", None]), max_size=9)
)


def find_maximum_clique(answers):
    """Return the indices of the largest set of pairwise matching answers; on a tie, the lexicographically first."""
    for size in range(len(answers), 0, -1):
        for indices in itertools.combinations(range(len(answers)), size):
            if all(same_answer(answers[i], answers[j]) for i in indices for j in indices):
                return list(indices)
    return []


@settings(max_examples=600)
@given(GROUPS)
def test_label_rewards_the_first_maximum_clique(answers):
    label = majority_vote(answers)
    rewarded = [index for index, answer in enumerate(answers) if same_answer(answer, label)]
    assert rewarded == find_maximum_clique(answers)
    assert label in answers if rewarded else label is None


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["5 hours"] + 7 * ["5 minutes"], "5 minutes"),
        (["A. Smith"] + 7 * ["A. Jones"], "A. Jones"),
        (["5"] + 3 * ["5 hours"] + 4 * ["5 minutes"], "5 minutes"),
        (["5 hours", "5 minutes", "5 cm", "7", "7"], "7"),
        (["5", "7", "7", "5 minutes"], "5 minutes"),
        (["5 hours", "7", "7", "5 minutes", "5 minutes"], "7"),
        (["5", "5°", "5 celsius", "5 radians", "7", "7"], "5 celsius"),
    ],
)
def test_vote_distinguishes_units_and_initials(answers, expected):
    assert majority_vote(answers) == expected


def test_vote_handles_1024_distinct_answers():
    answers = [f"A. {number}" for number in range(1023)] + ["A. 500.0"]
    assert majority_vote(answers) == "A. 500"


def test_skipped_groups_get_zero_reward():
    answers = [[], ["1", "2", None], []]
    assert match_reward(answers, [None, "1", "1"]).tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 0]]
    assert format_reward(answers).tolist() == [[0, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert random_reward(answers)[::2].tolist() == [[0, 0, 0], [0, 0, 0]]


def test_rewards_have_one_column_if_all_groups_are_skipped():
    torch.testing.assert_close(match_reward([[], []], [None, None]), torch.zeros(2, 1))


def test_rewards_are_empty_for_an_empty_batch():
    assert match_reward([], []).tolist() == []
