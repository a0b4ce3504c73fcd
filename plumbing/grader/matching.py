"""The match relation between answers, which both the reward and the vote use.

An answer's key is its canonical value followed by its qualifiers, from general to specific. Two answers match if one
key is a prefix of the other:

    5               (5,)
    5 hours         (5, {"h"})
    5 degrees       (5, "°")
    5 celsius       (5, "°", "C")

The keys form a trie. Every maximal set of pairwise matching answers is therefore a path from a root to a leaf, and is
exactly the set that matches that leaf. The vote needs no pairwise comparisons.
"""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache

from plumbing.grader.canonical import (
    INTEGER,
    canonicalize,
    canonicalize_item,
    exceeds_size_limit,
    match_choice,
    normalize_notation,
    split_top_level,
    unwrap_brackets,
)
from plumbing.grader.units import parse_units, spell_out_currencies

Key = tuple[Hashable, ...]


def same_answer(a: str | None, b: str | None) -> bool:
    """Return whether `a` and `b` have the same value and compatible qualifiers. A missing answer matches nothing."""
    if not a or not b:
        return False
    if canonicalize(a) != canonicalize(b):
        return False
    return a == b or all(x == y for x, y in zip(compute_key(a), compute_key(b), strict=False))


def count_matches(votes: list[str]) -> dict[str, int]:
    """Map each candidate label to the number of `votes` that match it, in the order of its first matching vote.

    A vote is not a candidate if another one is more specific: 5 counts for both 5 hours and 5 minutes, but as a label
    it would reward both.
    """
    spellings: dict[Key, str] = {}  # each key's first vote
    counts: dict[str, int] = {}
    for vote in votes:
        spelling = spellings.setdefault(compute_key(vote), vote)
        counts[spelling] = counts.get(spelling, 0) + 1
    if sum(map(len, spellings)) == len(spellings):  # fast path: no key has a qualifier
        return counts

    paths = {}  # each spelling's ancestors in the trie, then the spelling itself
    for key, spelling in spellings.items():
        prefixes = [key[:length] for length in range(1, len(key) + 1)]
        paths[spelling] = [spellings[prefix] for prefix in prefixes if prefix in spellings]
    ancestors = {spelling for path in paths.values() for spelling in path[:-1]}
    leaves = [spelling for spelling in counts if spelling not in ancestors]
    arrival_order = {spelling: index for index, spelling in enumerate(counts)}
    leaves.sort(key=lambda leaf: sorted(arrival_order[spelling] for spelling in paths[leaf]))
    return {leaf: sum(counts[spelling] for spelling in paths[leaf]) for leaf in leaves}


@lru_cache(maxsize=2**14)
def compute_key(answer: str) -> Key:
    return canonicalize(answer), *parse_qualifiers(answer)


def parse_qualifiers(answer: str) -> Key:
    """Return what the canonical form omits: the units, or the text after a letter that may be an initial."""
    if exceeds_size_limit(answer) or INTEGER.fullmatch(answer):
        return ()
    text = normalize_notation(spell_out_currencies(answer))
    if choice := match_choice(text):  # A. Smith and A. Jones both match A, but not each other
        return (("initial", canonicalize(choice["text"])),) if choice["delimiter"] == "." and choice["text"] else ()
    items = split_top_level(unwrap_brackets(text, r"\\text ?\{|\\?\{|[(\[]", r"\\?\}|[)\]]") or text, ",;")[::2]
    if len(items) > 1:
        item_units = [parse_unit_qualifiers(item) for item in items]
        if len(set(item_units) - {()}) > 1:  # 2 hours, 30 minutes: each unit belongs to its own value
            return (frozenset(Counter(zip(map(canonicalize_item, items), item_units, strict=True)).items()),)
    return parse_unit_qualifiers(text)


def parse_unit_qualifiers(text: str) -> Key:
    """Return the units in `text`. A temperature scale is a qualifier of the degree, so 5° matches 5°C and 5°F."""
    units = parse_units(text)
    if units and units - {"°"} in (set(), {"C"}, {"F"}, {"K"}):
        return "°", *(units - {"°"})
    return (frozenset(units),) if units else ()
