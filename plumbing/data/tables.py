"""Read a file or a hub data set as rows. Numbers stay strings, so 025 and 1.10 are preserved."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plumbing.console import print_rank_zero
from plumbing.errors import InputError

Row = dict[str, Any]
SHORT_NAMES = {
    "math": "DigitalLearningGmbH/MATH-lighteval::train",
    "math-test": "DigitalLearningGmbH/MATH-lighteval::test",
    "dapo": "open-r1/DAPO-Math-17k-Processed:en:train",
    "openrs": "knoveleng/open-rs::train",
    "math-pairs": "TMLR-Group-HF/Co-rewarding-RephrasedMATH",
    "dapo-pairs": "TMLR-Group-HF/Co-rewarding-RephrasedDAPO-14k",
    "openrs-pairs": "TMLR-Group-HF/Co-rewarding-RephrasedOpenRS",
    "math500": "HuggingFaceH4/MATH-500::test",
    "gsm8k": "openai/gsm8k:main:test",
    "amc": "AI-MO/aimo-validation-amc::train",
    "aime24": "HuggingFaceH4/aime_2024::train",
}
TRAINING_SPLITS = {"gsm8k": "openai/gsm8k:main:train"}
TEST_ONLY_SOURCES = ("math-test", "math500", "amc", "aime24")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet")
NON_WHITESPACE = re.compile(r"\S")
MAX_DEPTH = 50
DEPTH_ERROR = f"its lists and objects are nested over {MAX_DEPTH} deep"


@dataclass
class Table:
    # By 1-based row number: the line in .txt and JSON Lines, and the record after the header in CSV. Blank rows count.
    numbered_rows: dict[int, Row]
    delimiter: str = ""  # of a CSV or TSV file; determines whether a comma in a number may be a decimal comma

    @property
    def rows(self) -> list[Row]:
        return list(self.numbered_rows.values())


def normalize_column_name(name: str) -> str:
    """Map 'Final Answer', 'final-answer' and 'finalAnswer' to one key."""
    return re.sub(r"[\s_-]", "", name).casefold()


def resolve_training_source(source: str) -> str:
    """Resolve a short name to its training split, and warn if it has none."""
    if source in TEST_ONLY_SOURCES:
        print_rank_zero(f"{source} is a test set with no training split. A score on it afterwards is not held out.")
    return TRAINING_SPLITS.get(source, source)


def read_table(source: str, question_columns: Sequence[str] = (), other_columns: Sequence[str] = ()) -> Table:
    """The expected column names distinguish a CSV header from a title, and a JSON row from a wrapper object."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            import pyarrow.parquet

            return Table(dict(enumerate(convert_arrow_table(pyarrow.parquet.read_table(path)), 1)))
        if suffix in SUFFIXES:
            text = path.read_text(encoding="utf-8-sig")
            if suffix in (".csv", ".tsv"):
                return parse_csv(text, question_columns, other_columns)
            if suffix == ".txt":
                return Table({n: {"question": line} for n, line in enumerate(text.split("\n"), 1) if line.strip()})
            return parse_json(text, question_columns)
    except RecursionError:
        raise InputError(f"cannot read {source}: {DEPTH_ERROR}") from None
    except FileNotFoundError:
        raise InputError(f"there is no file {source}; check the path") from None
    except UnicodeError:
        raise InputError(f"{source} is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {source}: {error}") from None
    if source in SHORT_NAMES or (re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:]*){0,2}", source) and not path.is_file()):
        return Table(dict(enumerate(load_hub_rows(SHORT_NAMES.get(source, source)), 1)))
    raise InputError(f"{source} is not a {', '.join(SUFFIXES)} file, a hub id, or one of {', '.join(SHORT_NAMES)}")


def convert_arrow_table(table: Any) -> list[Row]:
    """Cast floats to strings in Arrow, which formats a float32 0.1 as 0.1 and not as 0.10000000149011612."""
    for i, column in enumerate(table.schema):
        if str(column.type) in ("float", "double"):
            table = table.set_column(i, column.name, table[i].cast("string"))
    return table.to_pylist()


def load_hub_rows(spec: str) -> list[Row]:
    name, config, split = [*spec.split(":"), "", ""][:3]
    try:
        import datasets

        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub, its client and the network raise unrelated exception types
        raise InputError(
            f"cannot load {name} from the hub; check the id, or pass a downloaded file ({error})"
        ) from None
    if not split:
        split = next(iter(splits)) if len(splits) == 1 else "train"
        print_rank_zero(f"{name}: using the split {split}, of {', '.join(splits)}")
    if split not in splits:
        raise InputError(f"{name} has no split {split}; write {name}:{config}:SPLIT with one of {', '.join(splits)}")
    return convert_arrow_table(splits[split].with_format("arrow")[:])


def exceeds_max_depth(values: list[Any]) -> bool:
    for _ in range(MAX_DEPTH):
        nested = [
            value.values() if isinstance(value, dict) else value for value in values if isinstance(value, list | dict)
        ]
        values = [value for inner in nested for value in inner]
    return any(isinstance(value, list | dict) for value in values)


def parse_json(text: str, question_columns: Sequence[str]) -> Table:
    """Accept concatenated objects (JSON Lines), an array of objects, or such an array under one key."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
    values, offset = [], 0
    while match := NON_WHITESPACE.search(text, offset):
        value, offset = decoder.raw_decode(text, match.start())
        values.append(value)
    if exceeds_max_depth(values):
        raise ValueError(DEPTH_ERROR)
    if len(values) == 1 and isinstance(values[0], dict):
        arrays = [
            v for v in values[0].values() if isinstance(v, list) and v and isinstance(v[0], dict) and "role" not in v[0]
        ]
        other_keys = {normalize_column_name(name) for name, value in values[0].items() if value not in arrays}
        if len(arrays) == 1 and other_keys.isdisjoint(map(normalize_column_name, question_columns)):
            values = arrays
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError('each row must be an object such as {"question": "..."}')
    line_numbers = [number for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json_lines = rows == values and len(rows) == len(line_numbers)
    return Table(dict(zip(line_numbers, rows, strict=True) if is_json_lines else enumerate(rows, 1)))


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def find_header(lines: list[str], question_columns: Sequence[str], other_columns: Sequence[str]) -> tuple[int, str]:
    """Return the header's line index and the delimiter: of the rows with a question column, the best match."""
    question_keys = set(map(normalize_column_name, question_columns))
    known_keys = question_keys.union(map(normalize_column_name, other_columns))
    nonblank_indices = [index for index, line in enumerate(lines) if line.strip(" ,;\t")]
    candidates = []
    for delimiter in ",;\t":
        rows = [
            [normalize_column_name(cell) for cell in split_line(lines[index], delimiter)] for index in nonblank_indices
        ]
        for index, keys, next_keys in zip(nonblank_indices, rows, [*rows[1:], []], strict=False):
            if question_keys.intersection(keys):
                precedes_header = any(
                    a in question_keys and b in question_keys for a, b in zip(keys, next_keys, strict=False)
                )
                has_number = any(map(str.isdigit, keys))
                width = max(i for i, key in enumerate(keys) if key)
                rank = len(known_keys.intersection(keys)), not precedes_header, not has_number, width, -index, len(keys)
                candidates.append((rank, index, delimiter))
    if not candidates:
        first = lines[nonblank_indices[0]] if nonblank_indices else ""
        remedy = "name their column with --question-column or in --question-template"
        raise ValueError(f"no header names the questions (the first row is {first[:200]!r}); {remedy}")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def parse_csv(text: str, question_columns: Sequence[str], other_columns: Sequence[str]) -> Table:
    csv.field_size_limit(2**31 - 1)  # cells.parse_text limits the cells that are used
    lines = text.split("\n", 50)
    header_index, delimiter = find_header(lines[:50], question_columns, other_columns)
    header = split_line(lines[header_index], delimiter)
    names = [normalize_column_name(cell) for cell in header if cell.strip()]
    if len(set(names)) < len(names):
        raise ValueError(f"two columns have the same name in {header}; rename one")

    body = io.StringIO("\n".join(lines[header_index + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for row_number, cells in enumerate(reader, 1):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than the header; put quotes around text that contains {delimiter!r}")
            if any(cell.strip() for cell in cells) and cells != header:
                rows[row_number] = dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {header_index + 1 + reader.line_num}: {error}") from None
    return Table(rows, delimiter)
