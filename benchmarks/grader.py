"""Count the grader's errors on labelled pairs, and time it against Math-Verify.

python -m benchmarks.grader pairs.jsonl    # rows of {"reference", "response", "equal", "source"}
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from math_verify import parse, verify

from plumbing.grader import canonicalize, extract_answer, same_answer
from plumbing.grader.matching import compute_key
from plumbing.storage import files


def grade_uncached(reference: str, response: str) -> bool:
    canonicalize.cache_clear()
    compute_key.cache_clear()
    return same_answer(extract_answer(response), reference)


def grade_with_math_verify(reference: str, response: str) -> bool:
    return verify(parse(f"\\boxed{{{reference}}}"), parse(response))


def benchmark_grader(name: str, grade_pair: Callable[[str, str], bool], rows: list[dict[str, Any]]) -> None:
    error_counts, durations = Counter[tuple[str, bool]](), []
    for row in rows:
        start = time.perf_counter()
        accepted = grade_pair(row["reference"], row["response"])
        durations.append(time.perf_counter() - start)
        error_counts[row["source"], accepted] += accepted != row["equal"]
    print(f"{name}: mean {1e6 * fmean(durations):.0f} us per pair, maximum {1e3 * max(durations):.1f} ms")
    for source, row_count in Counter(row["source"] for row in rows).items():
        false_accepts, false_rejects = error_counts[source, True], error_counts[source, False]
        print(f"  {source}, {row_count} rows: {false_accepts} false accepts, {false_rejects} false rejects")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    rows = files.read_jsonl(parser.parse_args().pairs)
    benchmark_grader("This grader", grade_uncached, rows)
    benchmark_grader("Math-Verify", grade_with_math_verify, rows)


if __name__ == "__main__":
    main()
