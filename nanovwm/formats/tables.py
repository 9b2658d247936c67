"""Read text files and tables (CSV, TSV, JSON lines, parquet) as editors and spreadsheets really save them.

The encoding, the delimiter and the decimal mark are detected. An error names the file, and the line if there is one.
"""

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
MAX_BYTES = 256 << 20  # 256 MiB
MAX_JSON_BYTES = 4 << 30  # 4 GiB
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)


class Row(NamedTuple):
    line: int  # in the file, counted from 1
    cells: list[str]


def decoded(raw: bytes, errors: str = "strict") -> str:
    """Decode UTF-8 or UTF-16 text, dropping any byte-order mark.

    Windows editors add that mark, and PowerShell's `>` and Excel's "Unicode text" write UTF-16.
    """
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors)
    return raw.decode("utf-8-sig", errors)


def read_text(path: Path, most: int = MAX_BYTES, errors: str = "strict") -> str:
    """Return the text of a file, refusing one of more than `most` bytes."""
    try:
        if path.stat().st_size > most:
            raise InputError(f"{path} is over the limit of {most >> 20:,} MiB for such a file")
        text = decoded(path.read_bytes(), errors)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16 ({brief(error)}). Save it as UTF-8.") from error
    return text.rstrip("\x1a")  # the end-of-file character of DOS


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and the object of each non-empty line in a JSON lines file."""
    lines = re.split("\r\n?|\n", read_text(path, MAX_JSON_BYTES))
    for number, line in enumerate(lines, 1):
        line = line.strip().removeprefix("\ufeff")  # concatenated files have a byte-order mark where each one starts
        if not line:
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError("it is no object")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", brief(error))
            raise InputError(f"{path}, line {number}: {cause}. Each line must be one whole JSON object.") from error
        yield number, record


def _guess_delimiter(text: str) -> str:
    """Return the first delimiter that most lines have outside quotes, or else a comma."""
    tail = text[-20_000:]  # the end of the file, away from any titles
    unquoted = re.sub(r'"[^"]*"', '""', tail)
    lines = [line.strip(" ") for line in unquoted.splitlines() if line.strip()]
    # A comma may be a decimal mark, so it comes after those that can't be. numpy.savetxt separates cells by spaces.
    for delimiter in ("\t", ";", "|", ",", " "):
        lines_with_it = [line for line in lines if delimiter in line]
        if len(lines_with_it) > len(lines) / 2:
            return delimiter
    return ","


def _parse_rows(text: str, path: Path) -> list[Row]:
    """Return the non-empty rows of delimited `text`, without their trailing empty cells."""
    delimiter = _guess_delimiter(text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or cells[0].lower().startswith("sep="):  # "sep=;" is a hint for Excel
                continue
            if delimiter == " " and cells[0] == "#":  # numpy.savetxt writes its header as a comment
                cells.pop(0)
            while cells and not cells[-1]:
                cells.pop()
            rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Save the table as CSV.") from error
    return rows


def read_rows(path: Path) -> list[Row]:
    """Return the rows of a delimited file, all of one width, without empty rows, empty columns or title lines."""
    rows = _parse_rows(read_text(path, errors="replace"), path)
    if not rows:
        raise InputError(f"{path} is empty")

    # A title is a row above the table that is narrower than most and holds no number.
    widths = Counter(len(row.cells) for row in rows)
    usual_width, _ = widths.most_common(1)[0]
    while len(rows[0].cells) < usual_width and not any(map(is_number, rows[0].cells)):
        rows.pop(0)

    width = max(usual_width, len(rows[0].cells))
    for line, cells in rows:
        if len(cells) > width:
            raise InputError(f"{path}, line {line}: {len(cells)} cells, but the table has {width} columns")
        cells.extend([""] * (width - len(cells)))

    filled_columns = [i for i in range(width) if any(row.cells[i] for row in rows)]
    return [Row(line, [cells[i] for i in filled_columns]) for line, cells in rows]


def plain(cell: str) -> str:
    """Undo a spreadsheet's formatting of a number: a typographic minus, or the quote that marks a cell as text."""
    return cell.replace("\N{MINUS SIGN}", "-").removeprefix("'")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with a point or a comma as its decimal mark."""
    return bool(NUMBER.fullmatch(plain(cell)))


def _check_numbers(rows: list[Row], path: Path) -> None:
    """Refuse a cell that is not a number, and commas that might separate thousands."""
    with_comma = []
    any_has_point = False
    for line, cells in rows:
        for cell in cells:
            if not cell:
                continue
            cell = plain(cell)
            if not is_number(cell):
                raise InputError(f"{path}, line {line}: {cell!r:.40} is not a plain number")
            if "," in cell:
                with_comma.append((line, cell))
            if "." in cell:
                any_has_point = True
    if not with_comma:
        return
    all_like_thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for _, cell in with_comma)
    if all_like_thousands or any_has_point:
        line, cell = with_comma[0]
        raise InputError(f"{path}, line {line}: the comma in {cell} may part thousands or decimals. Use a point.")


def _as_float(cell: str) -> float:
    text = plain(cell).replace(",", ".")
    return float(text or "nan")


def read_numbers(rows: list[Row], path: Path) -> list[list[float]]:
    """Return the cells of `rows` as floats. The decimal mark may be a point or a comma, and an empty cell is NaN."""
    _check_numbers(rows, path)
    return [[_as_float(cell) for cell in cells] for _, cells in rows]


def _json_lines_columns(path: Path) -> dict[str, Sequence[Any]]:
    """Return a column for each key that any record has. A record that lacks the key gives None."""
    records = [record for _, record in read_json_lines(path)]
    columns: dict[str, Sequence[Any]] = {}
    for record in records:
        for key in record:
            if key not in columns:
                columns[key] = [other.get(key) for other in records]
    return columns


def _parquet_columns(path: Path) -> dict[str, Sequence[Any]]:
    parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {path}")
    try:
        table = parquet.read_table(path, memory_map=True)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{path} can't be read as a table: {brief(error)}") from error
    return dict(zip(table.column_names, table.columns, strict=True))


def _delimited_columns(path: Path) -> dict[str, Sequence[Any]]:
    header, *rows = read_rows(path)
    for name, count in Counter(header.cells).items():
        if name and count > 1:
            raise InputError(f"{path} has two columns named {name!r:.60}. Rename one.")
    return {name: [row.cells[i] for row in rows] for i, name in enumerate(header.cells)}


def read_columns(path: Path) -> dict[str, Sequence[Any]]:
    """Return the columns, by name, of a JSON lines file, a parquet file, or a delimited file with a header.

    A parquet file's cells stay in Arrow's format. Pass each through `plain_value` when it is needed.
    """
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _json_lines_columns(path)
    if suffix == ".parquet":
        return _parquet_columns(path)
    return _delimited_columns(path)


def column(columns: dict[str, Sequence[Any]], name: str, path: Path) -> Sequence[Any]:
    """Return the column called `name`, or else the only one whose name differs just in letter case."""
    if name in columns:
        return columns[name]
    matches = [key for key in columns if key.lower() == name.lower()]
    if len(matches) != 1:
        raise InputError(f"{path} has no column {name!r}. Its columns are: {', '.join(columns):.300}")
    return columns[matches[0]]


def plain_value(cell: Any) -> Any:
    """Return a cell as a Python value, unpacking it if it is an Arrow scalar."""
    if hasattr(cell, "as_py"):
        return cell.as_py()
    return cell
