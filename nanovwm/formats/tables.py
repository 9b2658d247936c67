"""Read text, and tables of it, as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import InputError, brief, import_extra

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
MAX_BYTES, MAX_JSON_BYTES = 256 << 20, 4 << 30
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)


class Row(NamedTuple):
    line: int
    cells: list[str]


def decoded(raw: bytes, errors: str = "strict") -> str:
    """Windows editors add a byte-order mark, and PowerShell's `>` and Excel's "Unicode text" write UTF-16."""
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig", errors)


def read_text(path: Path, most: int = MAX_BYTES, errors: str = "strict") -> str:
    try:
        if path.stat().st_size > most:
            raise InputError(f"{path} is over the limit of {most >> 20:,} MiB for such a file")
        return decoded(path.read_bytes(), errors).rstrip("\x1a")
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16 ({brief(error)}). Save it as UTF-8.") from error


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record, with its line's number."""
    for number, line in enumerate(re.split("\r\n?|\n", read_text(path, MAX_JSON_BYTES)), 1):
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined have a mark at each one's start
            try:
                if not isinstance(record := json.loads(line), dict):
                    raise ValueError("it is no object")
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", brief(error))
                raise InputError(f"{path}, line {number}: {cause}. Each line must be one whole JSON object.") from error
            yield number, record


def read_rows(path: Path) -> list[Row]:
    """The rows of a delimited file, all of one width. Empty rows and columns, and titles above the table, are gone."""
    text = read_text(path, errors="replace")
    body = re.sub(r'"[^"]*"', '""', text[-20_000:]).splitlines()
    lines = [line.strip(" ") for line in body if line.strip()]
    # A comma may be a decimal mark, so it comes after the two that can't. Spaces are how numpy.savetxt parts cells.
    delimiter = next((d for d in "\t;|, " if sum(d in line for line in lines) > len(lines) / 2), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Save the table as CSV.") from error
    rows = [row for row in rows if any(row.cells) and not row.cells[0].lower().startswith("sep=")]
    for row in rows:
        row.cells[:] = row.cells[1:] if delimiter == " " and row.cells[0] == "#" else row.cells
        while row.cells and not row.cells[-1]:
            row.cells.pop()
    if not rows:
        raise InputError(f"{path} is empty")
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    while len(rows[0].cells) < usual and not any(map(is_number, rows[0].cells)):
        rows.pop(0)
    width = max(usual, len(rows[0].cells))
    if longer := next((row for row in rows if len(row.cells) > width), None):
        raise InputError(f"{path}, line {longer.line}: {len(longer.cells)} cells, but the table has {width} columns")
    filled = [i for i in range(width) if any(i < len(row.cells) and row.cells[i] for row in rows)]
    return [Row(line, [cells[i] if i < len(cells) else "" for i in filled]) for line, cells in rows]


def plain(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-").removeprefix("'")  # a spreadsheet marks text with a quote


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(plain(cell)))


def read_numbers(rows: list[Row], path: Path) -> list[list[float]]:
    """With a point or a comma as the decimal mark. An empty cell is NaN."""
    cells = [(line, plain(cell)) for line, row in rows for cell in row if cell]
    if bad := next(((line, cell) for line, cell in cells if not is_number(cell)), None):
        raise InputError(f"{path}, line {bad[0]}: {bad[1]!r:.40} is not a plain number")
    commas = [(line, cell) for line, cell in cells if "," in cell]
    thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas)
    if commas and (thousands or any("." in cell for _, cell in cells)):
        line, cell = commas[0]
        raise InputError(f"{path}, line {line}: the comma in {cell} may part thousands or decimals. Use a point.")
    return [[float(plain(cell).replace(",", ".") or "nan") for cell in row] for _, row in rows]


def read_columns(path: Path) -> dict[str, Sequence[Any]]:
    """A table with a header, as CSV, JSON lines or parquet. The cells of parquet stay packed until `plain_value`."""
    if path.suffix.lower() == ".jsonl":
        records = [record for _, record in read_json_lines(path)]
        return {key: [record.get(key) for record in records] for key in {k: 0 for r in records for k in r}}
    if path.suffix.lower() == ".parquet":
        parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {path}")
        try:
            table = parquet.read_table(path, memory_map=True)
        except (ValueError, TypeError, OSError) as error:
            raise InputError(f"{path} can't be read as a table: {brief(error)}") from error
        return dict(zip(table.column_names, table.columns, strict=True))
    header, *rows = read_rows(path)
    if twice := [name for name, count in Counter(header.cells).items() if name and count > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r:.60}. Rename one.")
    return {name: [row.cells[i] for row in rows] for i, name in enumerate(header.cells)}


def column(columns: dict[str, Sequence[Any]], name: str, path: Path) -> Sequence[Any]:
    """In any letter case."""
    found = [name] if name in columns else [key for key in columns if key.lower() == name.lower()]
    if len(found) != 1:
        raise InputError(f"{path} has no column {name!r}. Its columns are: {', '.join(columns):.300}")
    return columns[found[0]]


def plain_value(cell: Any) -> Any:
    return cell.as_py() if hasattr(cell, "as_py") else cell
