"""The grader: extract a response's answer, and compare answers by value. It imports no other project module.

Nothing is rounded or executed. An ambiguous answer is compared as text, because training reinforces every false accept.
"""

from plumbing.grader.canonical import canonicalize
from plumbing.grader.extraction import extract_all_boxes, extract_answer
from plumbing.grader.matching import count_matches, same_answer

__all__ = ["canonicalize", "count_matches", "extract_all_boxes", "extract_answer", "same_answer"]
