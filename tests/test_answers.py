"""The grader: answer extraction, equivalence, and robustness to arbitrary input."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plumbing.grader import canonicalize, extract_all_boxes
from rewards import extract_answer, same_answer

# The answers on a line are equal, and differ from those on every other line.
EQUIVALENT_ANSWERS = r"""
27 | 27.0 | 027 | +27 | 27. | x = 27 | \$27 | 27\% | 27^\circ | 27° | 27 \text{ cm}^2 | 27 apples | 3^3 | \text{27}
27 | 27\,\mathrm{m/s} | 27 \text{ square units} | 27th | 20 + 7 = 27 | \textbf{27} | $27$ | ２７ | 27 km
0.5 | .5 | \frac12 | \dfrac{1}{2} | 1/2 | \frac{2}{4} | \frac 1 2 | ½ | 2^{-1} | 5e-01 | 5 \times 10^{-1}
-0.5 | -\frac12 | \frac{-1}{2} | \frac{1}{-2} | −1/2
1000 | 1,000 | 1,\!000 | 1{,}000 | 1\,000 | 10^3 | 1e3
2.5 | 2\frac12 | 2 \frac{1}{2} | 2 1/2
12.5 | 12\frac{1}{2}\% | 12½% | 12 1/2 % | 12\tfrac12 \text{ percent}
\frac{100}{3} | 33\frac13\% | 33.\overline{3}\%
-2.5 | -2\frac12\% | -2\frac{1}{2}
\frac13 | 0.\overline{3} | \frac{1}{3} \approx 0.33
\frac16 | 0.1\overline{6}
3\sqrt{13} | \sqrt{117} | 3\sqrt {13} | 3 \cdot \sqrt{13} | 3√13 | 3*sqrt(13)
\frac{\sqrt2}{2} | \frac{1}{\sqrt{2}} | \sqrt{\frac12} | 2^{-1/2}
\sqrt2 - 1 | -1 + \sqrt{2} | \frac{1}{1+\sqrt2}
-2 | \sqrt[3]{-8} | 2i^2
2i | \sqrt{-4}
\frac{3\pi}{4} | \frac34\pi | 3π/4 | 0.75\pi | \frac{3\pi}{4} \text{ radians}
x^2 + 2x + 1 | 1 + 2x + x^{2} | (x+1)^2 | y = \left(x + 1\right)^2 | f(x) = x^2+2x+1
(1, 2) | \left( 1,2 \right) | x=1, y=2 | y=2, x=1 | (x, y) = (1, 2) | 1 < x < 2 | \{t \mid 2 > t > 1\}
(1, 2] | 1 < x \le 2 | x \in (1,2]
[2, \infty) | x \geq 2 | 2 \leq x | [2, +∞)
(-\infty, 0) \cup (1, \infty) | (1,\infty) \cup (-\infty,0) | x < 0 \text{ or } x > 1
1, 2 | 2, 1 | \{1, 2\} | 1 \text{ and } 2 | x = 2 \text{ or } x = 1
1 \pm \sqrt3 | 1 - \sqrt{3}, 1 + \sqrt{3}
\begin{pmatrix} 1/2 \\ 3 \end{pmatrix} | \begin{bmatrix} \frac{1}{2} \\ 3 \\ \end{bmatrix}
C | (C) | \text{(C)} | \textbf{C} | c | C) | c) | \text{(C) } 14 | C) 3x+1 | \text{C: none of these} | C. -4 | Option C
C | \textbf{(C)}\ \frac{1}{2} | \mathbf{(C)}\ 7 | (C)14 | \text{C. } 30^\circ C
F | f | (F)
Non-toxic | non-toxic
Sci/Tech | SCI/TECH | sci/tech
Health And Beauty | health and beauty
LABEL_1 | label_1
720 | 6! | \mathbf{720} | **720** | \[ 720 \] | 7.2E+2 | 720\,\mathrm{N} | 720 \mathrm{~K} | 720\,\Omega | 6 \cdot 5!
792 | \binom{12}{5} | {12 \choose 5} | \dbinom{12}{7}
a(b+c) | ab+ac
25\pi | \pi(5)^2
\text{Evelyn} | evelyn
52_8 | 52_{8}
\sin 2x | \sin(2x)
\text{4:30 p.m.} | 4:30 \text{ p.m.}
x + y = 3 | 3 = y + x
"""
DISTINCT_ANSWERS = r"""
3 | 13 | 52 | 52_9 | 2 7 | 27 \text{ million} | 27 thousand | 27 \text{ or more} | 27 \text{ thirds} | 27x | 27!
27\text{i} | 27 \text{ p.m.} | 27 \text{ a.m.} | 27 \text{ km west} | 27 \text{ km east} | 27 abcd | 27k | 27^2
0.33 | 0.3333333333333333 | \frac{1}{2^{99}} | \frac{1}{2^{98}} | 0 | 10^{40} | 10^{40}+1 | 2100 | (2,100) | 1,00
(2, 1) | [1, 2] | [1, 2) | 1, 1, 2 | 12 | x > 2 | x \neq 2 | x | \sqrt{x^2} | x = 2x + 1 | 2x + 1 | 3 + 4 = 8 | 8
\sin 30^\circ | \sin 30 | 2\sin x | \sin^{-1} x | \frac{1}{\sin x} | f(g(x)) | g(f(x)) | no | on | ACB | ABC | R | r
A, B | B, A | 1/2x | x/2 | \frac{1}{0} | \frac{2}{0} | 4:30 | 4:30 \text{ a.m.} | 2:15 | a_{12} | a_{21} | x + y = 4
\begin{pmatrix} 3 \\ 1/2 \end{pmatrix} | \begin{pmatrix} 1/2 & 3 \end{pmatrix} | \log_2 8 | \log_3 8 | (1,2),(3,4)
x_1 \approx 3.2 | x_1 \approx 4.5 | AB=3, CD=4 | AB=4, CD=3 | f(x)=1, g(x)=5 | f(x)=5, g(x)=1 | x=1 \text{ or } y=2
x\ge0,y\le0 | x\le0,y\ge0 | x<0 \text{ or } y>1 | \log_10(5) | \log_10(7) | 10-12 | 20-22 | 0.(3) | 0.(6) | \ln{2}x
\ln(2x) | \sin \pi/6 | \frac{\sin\pi}{6} | [2.5] | 1A_{16} | A_{16} | 1 - 20\% | -19 | 3 \text{ May} | 3 twelfths
\log_2 128 | \log_21 28 | N(0) e^{-kt} | T(n-1)+1 | Tn-T+1 | Q(0)e^{-t} | V(0)e^{t} | u(5) | 5u | \sigma(6) | 6\sigma
2024-01-05 | 2024-05-01 | 4/8/2022 | 1/2/2022 | (C), (D) | C) 3, D) 4 | C:D | (C)^2 | (C) + 1 | (c) 5 | 6!! | 721!
2024-01 | 2023 | 2024 - 02 - 05 | 2024 - 05 - 02 | 27 \text{ Jan} | 27 \text{ Feb} | 27 lakh | 1 - 12\frac12\% | -11.5
12\frac12 + 2\% | 14.5
"""
EQUIVALENCE_CLASSES = [line.split(" | ") for line in EQUIVALENT_ANSWERS.strip().splitlines()]


@pytest.mark.parametrize("row", EQUIVALENCE_CLASSES, ids=[row[0] for row in EQUIVALENCE_CLASSES])
def test_equivalent_notations_match(row):
    assert [answer for answer in row if not same_answer(extract_answer(f"\\boxed{{{answer}}}"), row[0])] == []


def test_distinct_values_do_not_match():
    answers = list(dict.fromkeys(row[0] for row in EQUIVALENCE_CLASSES))
    answers += DISTINCT_ANSWERS.strip().replace("\n", " | ").split(" | ")
    assert [pair for pair in itertools.combinations(answers, 2) if same_answer(*pair)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"not \boxed{1} but \boxed{2}", "2"), (r"use \boxed to mark. So \boxed{4}", "4"), (r"\boxed {4}", "4"),
     (r"\boxed{4}, as \boxed is asked", "4"), (r"$\boxed 2$, so \boxed{3}", "3"), (r"it is $\boxed 2$.", "2"),
     (r"\fbox{5}", "5"), (r"\boxed{\frac{1}{\sqrt{2}}} m", r"\frac{1}{\sqrt{2}}"), (r"\boxed{\{1\}}", r"\{1\}"),
     (r"\boxed{1} no, \boxed{\frac{1}{2", None), (r"\boxed{}", None), (r"\boxed{\text{ }}", None), ("42", None),
     (r"\boxed{0}. So $\boxed{4}$ and $\boxed{9}$.", "4, 9"), (r"\boxed{2}, \boxed{3}, or \boxed{11}", "2, 3, 11"),
     (r"\( x_1 = \boxed{1} \quad \text{and} \quad x_2 = \boxed{2} \)", "1, 2"), (r"\boxed{4}, \boxed{4}", "4"),
     (r"\boxed{x<1} or \boxed{x>2}", "x<1 or x>2"), (r"\boxed{1}, or rather \boxed{2}", "2"),
     (r"\boxed{\boxed{4}}", "4"), (r"<think>\boxed{42}. No, start again", None), (r"<think>.</think>\boxed{7}", "7")],
)  # fmt: skip
def test_last_box_is_extracted(text, expected):
    assert extract_answer(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"The result is \boxed{12}. I have put it in \boxed{} as requested.", "12"),
        (r"\boxed{12}, in the format \boxed{\text{ }} or \boxed{...} or \boxed{\ldots}", "12"),
        (r"\boxed{1} and \boxed{2}, each in \boxed{}", "1, 2"),
        (r"\boxed{1} is wrong. In \boxed{}, \boxed{2}", "2"),
        (r"\boxed{12}, in \boxed{}. No: \boxed{", None),
    ],
)
def test_empty_boxes_are_ignored(text, expected):
    assert extract_answer(text) == expected


@pytest.mark.parametrize("extract", [extract_answer, extract_all_boxes])
@pytest.mark.parametrize(
    ("text", "equal", "unequal"),
    [
        (r"So $x = \boxed{3}$ and $y = \boxed{8}$.", "x=3, y=8", "x=8, y=3"),
        (r"y = \boxed{8}, x = \boxed{3}", "(3, 8)", "(8, 3)"),
        (r"\(\alpha\) = \(\boxed{3}\), \quad \beta=\boxed{8}", r"\alpha=3, \beta=8", r"\alpha=8, \beta=3"),
        (r"AB = \boxed{3} and CD = \boxed{8}", "AB=3, CD=8", "AB=8, CD=3"),
        (r"x = \boxed{3}, \boxed{y = 8}", "(3, 8)", "(8, 3)"),
        (r"x = \boxed{3}, y = \boxed{3}", "(3, 3)", "3"),
        (r"\boxed{x = 3}, \boxed{y = 3}", "(3, 3)", "3"),
        (r"x = \boxed{3} or y = \boxed{8}", "x=3 or y=8", "(3, 8)"),
        (r"x = \boxed{3} or x = \boxed{8}", "8, 3", "(3, 8)"),
        (r"x_1 = \boxed{3}, x_2 = \boxed{8}", "8, 3", "(3, 8)"),
        (r"2x = \boxed{3}, y = \boxed{8}", "3, 8", "x=3, y=8"),
        (r"y - x = \boxed{3}, y = \boxed{8}", "3, 8", "x=3, y=8"),
        (r"n = \boxed{8}. A second solution gives k = \boxed{8}.", "8", "(8, 8)"),
    ],
)
def test_boxes_keep_distinct_variable_names(extract, text, equal, unequal):
    assert same_answer(extract(text), equal)
    assert not same_answer(extract(text), unequal)


TAG_PATTERN, PREFIX_PATTERN = r"(?s)<answer>(.*?)</answer>", r"Answer:\s*(.+)"


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (TAG_PATTERN, r"<answer>\boxed{42}</answer>", "42"),
        (TAG_PATTERN, r"<answer> $\boxed{42}$ </answer> \boxed{7}", "42"),
        (TAG_PATTERN, r"<answer>\boxed{}</answer>", None),
        (TAG_PATTERN, "<answer>**42**</answer>", "42"),
        (TAG_PATTERN, "<answer>_positive_</answer>", "positive"),
        (PREFIX_PATTERN, "**Answer:** 15", "15"),
        (PREFIX_PATTERN, "**Answer:**15", "15"),
        (PREFIX_PATTERN, "**Answer**: 15", "15"),
        (PREFIX_PATTERN, "**Answer:**\n\n15", "15"),
        (PREFIX_PATTERN, "**Final Answer: 15**", "15"),
        (PREFIX_PATTERN, "**Answer: *15***", "15"),
        (PREFIX_PATTERN, "__Answer:__ ***15*** cm", "15 cm"),
        (PREFIX_PATTERN, "Answer: **`15`**", "15"),
        (PREFIX_PATTERN, r"**Answer:** \(\boxed{15}\).", "15"),
        (r"\*\*Answer:\*\* (.+)", "**Answer:** *15*", "15"),
        (r"\*\*(.+?)\*\*", "It is **15**.", "15"),
    ],
)
def test_markup_is_removed_from_a_pattern_match(pattern, text, expected):
    assert extract_answer(text, pattern) == expected


@pytest.mark.parametrize(
    "answer", ["2*3*4", "2 * 3 * 4", "2**3 + 4**5", "2 **3 + 4**5", "(a)*b*(c)", "A*", "z^* w^*", "a_1 b_2", "__init__"]
)
def test_operators_and_identifiers_are_not_emphasis(answer):
    assert extract_answer(f"Answer: {answer}", PREFIX_PATTERN) == answer
    assert extract_answer(f"**Answer:** {answer}", PREFIX_PATTERN) == answer


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("", r"<think>\boxed{1}</think>I do not know.", None),
        ("", r"\boxed{1}</think>I do not know.", None),
        ("", r"<think>a</think>\boxed{1}<think>b</think>", None),
        ("", r"<think>\boxed{1}</think>\boxed{2}", "2"),
        (PREFIX_PATTERN, "<think>Answer: 1</think>I do not know.", None),
        (r"^\s*(\d+)", "<think>1</think>\n\n2", "2"),
        (TAG_PATTERN, "<think>I will use <answer> tags.</think><answer>2</answer>", "2"),
        (r"(?s)</think>\s*(.+)", "<think>1</think>\n2", "2"),
        (r"(?s)<think>.*</think>\s*<answer>(.*)</answer>", "<think>1</think> <answer>2</answer>", "2"),
        (r"<think>(.*)</think>", "<think>1</think>2", "1"),
        (r"(?s)</think>\s*(.+)", "<think>1</think>2<think>3", None),
    ],
)
def test_answers_inside_reasoning_are_ignored(pattern, text, expected):
    assert extract_answer(text, pattern) == expected


def test_deeply_nested_emphasis_does_not_overflow_the_stack():
    assert extract_answer("*_" * 3000 + "x" + "_*" * 3000 + "\nAnswer: 15", PREFIX_PATTERN) == "15"


UNITS = r"""
5 hours | 5 \text{ h} | 5 hrs
5 minutes | 5 \text{ min}
5 cm | 5 \text{ centimeters}
5 \text{ cm}^2 | 5 square centimetres | 5 \text{ sq. cm}
5 \text{ m}
5 \text{ kg} | 5 kilograms
5 grams
5 mph | 5 miles per hour
5 miles
5 \text{ m/s} | 5 meters per second
5 \text{ s/m}
€5 | 5 euros
5 decades
5 \text{ nm}
5 \text{ MB}
5 \text{ GB}
\$5 | $5 | 5 dollars
5 cents
5^\circ \text{C} | 5 degrees celsius
5^\circ \text{F}
"""


def test_known_units_must_be_equal():
    groups = [line.split(" | ") for line in UNITS.strip().splitlines()]
    for first, second in itertools.product(groups, groups):
        for a, b in itertools.product(first, second):
            assert same_answer(a, b) == (first is second), (a, b)
            assert canonicalize(a) == canonicalize(b) and same_answer(a, "$5$") and same_answer(a, "5 apples"), a
    assert same_answer("5°", r"5^\circ \text{C}") and not same_answer("5°", "5 radians")


def test_list_units_are_compared_per_item():
    assert not same_answer("2 hours and 30 minutes", "30 hours and 2 minutes")
    assert same_answer("2 hours and 30 minutes", r"30 \text{ min}, 2 \text{ h}")
    assert same_answer("3 and 5 cm", "3 cm, 5 cm") and same_answer("2 hours, 30 minutes", "2, 30")
    assert not same_answer("(2 hours, 30 minutes)", "(2 minutes, 30 hours)")
    assert same_answer("(2 hours, 30 minutes)", "x = 2 hours, y = 30 minutes")
    assert same_answer(r"\{2 hours, 30 minutes\}", r"\text{2 hours, 30 minutes}")


def test_initial_is_not_a_choice_letter():
    assert not same_answer("A. Smith", "A. Jones") and same_answer("A. Smith", r"\text{A. smith}")
    assert same_answer(r"\text{(C) } 14 cm", "C) 14 cm")


@pytest.mark.parametrize(
    "answer",
    ["9^{9^{9^{9}}}", "9^9^9^9", "99999999!", "1e999999999", "9" * 5000, "{" * 5000 + "2" + "}" * 5000, "(" * 59 + "2",
     r"\sqrt" * 75 + "2", "(a+b+c)^{99}", r"\sqrt[99999999999]{2}", r"\sqrt2^{99999999999}", "2^{2000}" * 45,
     "(" * 20 + "9^{600}" + ")^{600}" * 20, "__import__('os').abort()", "a " * 199, r"2\text{" + "ab" * 150,
     "(" * 14 + r"1+\sqrt2" + ")^6" * 14, "√" * 398 + "x", r"\binom{10^9}{10^5}", "(" * 50 + "9" + "!)" * 50],
    ids=lambda answer: answer[:12],
)  # fmt: skip
def test_oversized_answers_terminate_with_the_same_result_in_a_thread(answer):
    with ThreadPoolExecutor(1) as pool:
        form = pool.submit(canonicalize.__wrapped__, answer).result(timeout=60)
    assert form == canonicalize(answer) != canonicalize("1")


LATEX_FRAGMENTS = [
    *"0129.,;+-*/^_!=<>(){}[]|&%$ xyeiA²٣",
    r"\frac",
    r"\sqrt",
    r"\pi",
    r"\text{",
    r"\pm",
    r"\cup",
    r"\sin",
    r"\binom",
    r"\choose",
    "or",
    r"\\",
    r"\{",
    r"\}",
    r"\begin{pmatrix}",
    r"\end{pmatrix}",
    r"\overline{3}",
    r"\boxed",
    "\n",
    "\\",
]
ANSWERS = st.lists(st.sampled_from(LATEX_FRAGMENTS), min_size=1, max_size=14).map("".join) | st.text(min_size=1)


@settings(max_examples=1000)
@given(ANSWERS, ANSWERS)
def test_any_text_is_graded_reflexively_and_symmetrically(a, b):
    assert canonicalize.__wrapped__(a) == canonicalize.__wrapped__(a) and same_answer(a, a)
    assert same_answer(a, b) == same_answer(b, a)
    assert extract_answer(f"\\boxed{{{a}}}") != ""


@given(st.fractions(max_denominator=999), st.fractions(max_denominator=999))
def test_arithmetic_is_exact(a, b):
    x, y = (rf"\frac{{{value.numerator}}}{{{value.denominator}}}" for value in (a, b))
    assert same_answer(f"{x} - {y}", str(a - b)) and same_answer(rf"{x} \cdot {y}", str(a * b))
    assert not same_answer(x, str(a + Fraction(1, 10**30)))
