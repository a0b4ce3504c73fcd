"""Built-in questions, each with a paraphrase: sums for the toy, and word problems for small pretrained models."""

import random

from plumbing.data import Question
from plumbing.data.prompting import Examples, read_examples
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.grader import extract_answer

MAX_VALIDATION_QUESTIONS = 256
EXAMPLES = [
    ("Nora had 12 stickers and gave 4 away. How many stickers does she have left?", r"12 - 4 = \boxed{8}"),
    ("A shelf holds 6 boxes with 7 pens in each. How many pens are there?", r"6 * 7 = \boxed{42}"),
    ("There are 25 ducks on a pond, and 13 more land. How many ducks are there now?", r"25 + 13 = \boxed{38}"),
]
NAMES = ["Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivan", "Jo"]
OBJECTS = ["apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "cookies", "beads", "cards"]
# An operation and two paraphrases. `total` is the sum or the product of a and b; the answer to - and / is a.
PROBLEM_TEMPLATES = [
    ("+", "{n} has {a} {t} and finds {b} more. How many {t} does {n} have now?",
     "One bag holds {b} {t} and another holds {a}. How many {t} are in both bags together?"),
    ("+", "{n} gave away {b} {t} and still has {a}. How many {t} did {n} have at first?",
     "After {b} {t} were sold, a shop had {a} left. How many {t} did the shop start with?"),
    ("-", "{n} has {total} {t} and loses {b}. How many {t} are left?",
     "{b} of the {total} {t} in a box are taken out. How many {t} stay in the box?"),
    ("-", "{n} has {b} {t} and wants {total}. How many more {t} does {n} need?",
     "A jar held {b} {t}. Some were added, and now it holds {total}. How many {t} were added?"),
    ("*", "{n} buys {b} packs of {a} {t} each. How many {t} does {n} buy?",
     "Each of {b} children brings {a} {t}. How many {t} do they bring in all?"),
    ("/", "{n} shares {total} {t} equally among {b} friends. How many {t} does each friend get?",
     "{total} {t} are packed in bags of {b}. How many bags are filled?"),
]  # fmt: skip


def load_few_shot_examples(cfg: Config) -> Examples:
    """Require an extractable answer in each example: the model imitates their format, and a reward needs an answer."""
    if not cfg.examples:
        return EXAMPLES[: cfg.worked_examples]
    examples = read_examples(cfg.examples)
    for number, (_, response) in enumerate(examples, 1):
        if extract_answer(response, cfg.answer_pattern) is None:
            raise InputError(
                f"response {number} of {cfg.examples} has no answer; box it, or give an --answer-pattern that finds it"
            )
    return examples


def build_preamble(system: str, examples: Examples) -> list[dict[str, str]]:
    """Return the messages that precede each question: the system message and the few-shot examples."""
    messages = [{"role": "system", "content": system}] if system else []
    for question, answer in examples:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def generate_sums() -> tuple[list[Question], list[Question]]:
    """Return training and validation sums of two numbers below 100. Holding out a + b also holds out b + a."""
    pairs = [(a, b) for a in range(100) for b in range(a + 1)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    validation = [rng.sample(pair, 2) for pair in pairs[:MAX_VALIDATION_QUESTIONS]]
    training = sorted({order for a, b in pairs[MAX_VALIDATION_QUESTIONS:] for order in ((a, b), (b, a))})

    def build_question(a: int, b: int) -> Question:
        return Question(f"{a:02}+{b:02}=", f"add {b:02} to {a:02}:", str(a + b))

    return [build_question(*pair) for pair in training], [build_question(*pair) for pair in validation]


def generate_word_problems() -> tuple[list[Question], list[Question]]:
    """Return one-step training and validation problems. No template occurs twice with the same numbers."""
    rng, questions = random.Random(0), []
    for operation, *templates in PROBLEM_TEMPLATES:
        is_additive = operation in "+-"
        numbers = [(a, b) for a in range(2, 60) for b in range(2, 60 if is_additive else 13)]
        for a, b in rng.sample(numbers, 400):
            total = a + b if is_additive else a * b
            values = {"a": a, "b": b, "total": total, "n": rng.choice(NAMES), "t": rng.choice(OBJECTS)}
            first, second = (template.format(**values) for template in rng.sample(templates, 2))
            questions.append(Question(first, second, str(total if operation in "+*" else a)))
    rng.shuffle(questions)
    return questions[MAX_VALIDATION_QUESTIONS // 2 :], questions[: MAX_VALIDATION_QUESTIONS // 2]
