"""Load questions from a file or a hub data set, and tokenize them as prompts."""

from plumbing.data.questions import (
    deduplicate,
    filter_labeled,
    filter_questions,
    load_questions,
    print_first_prompt,
    split_validation,
    tokenize_questions,
)
from plumbing.data.rows import Question, normalize_question

__all__ = [
    "Question",
    "deduplicate",
    "filter_labeled",
    "filter_questions",
    "load_questions",
    "normalize_question",
    "print_first_prompt",
    "split_validation",
    "tokenize_questions",
]
