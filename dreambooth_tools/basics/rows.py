"""The rows of a table in CSV, JSON Lines or JSON, as people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.definitions import MIB
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import read_text

MAX_METADATA_BYTES = 64 * MIB
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[-\s]+", "_", name.strip().lower())


def find_csv_header(path: Path, lines: list[str], file_columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The index, separator and columns of the header: the first line that names a file column and another."""
    for index, line in enumerate(lines[:20]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator), [])
            header = [column_key(cell).strip('"') for cell in cells]
            names = set(header) - {""}
            if len(names) > 1 and names.intersection(file_columns):
                return index, separator, header
    raise UserError(f"{path} has no header that names its columns. Begin it with the line: file_name,text")


def read_csv(path: Path, text: str, file_columns: Sequence[str]) -> Rows:
    lines = text.split("\n")
    start, separator, header = find_csv_header(path, lines, file_columns)
    for name, count in Counter(header).items():
        if name and count > 1:
            raise UserError(f"{path} has two columns called {name}. Rename one.")
    body = io.StringIO("\n".join(lines[start + 1 :]))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in rows:
        line = start + 1 + rows.line_num
        if "".join(cells[len(header) :]).strip():
            raise UserError(f"{path}, line {line}, has more cells than the header. Put quotes around the caption.")
        if "".join(cells).strip():
            row = itertools.zip_longest(header, cells, fillvalue="")
            yield line, {name: cell for name, cell in row if name}


def read_jsonl(path: Path, text: str) -> Rows:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        with blame(f"Cannot parse {path}, line {line}", 'Write each line as {"file_name": "...", "text": "..."}.'):
            row = json.loads(content, parse_int=str)
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
        yield line, {column_key(key): value for key, value in row.items()}


def read_rows(path: Path, file_columns: Sequence[str]) -> list[tuple[int, dict[str, Any]]]:
    """A table in CSV, JSON Lines or JSON."""
    text = read_text(path, MAX_METADATA_BYTES)
    with blame(f"Cannot parse {path}", "Give it a row for each photo, and check its quotes and its captions' length."):
        if path.suffix.lower() == ".json":
            text = "\n".join(json.dumps(row) for row in json.loads(text))
        return list(read_csv(path, text, file_columns) if path.suffix.lower() == ".csv" else read_jsonl(path, text))
