"""Read text files and tables (CSV, TSV, JSON lines, parquet) as editors and spreadsheets really save them.

The encoding, the delimiter and the decimal mark are detected. An error names the file, and the line if there is one.
"""

import csv
import errno
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import InputError, SetupError, brief, import_extra

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
MAX_BYTES = 256 << 20  # 256 MiB
MAX_JSON_BYTES = 4 << 30  # 4 GiB
MAX_TITLE_ROWS = 20  # above a header
HEAD_BYTES = 1 << 20  # how much of a file is read to tell what it holds
PARQUET_BATCH_ROWS = 256  # decoded at a time
DELIMITERS = ("\t", ";", "|", ",", " ")  # a comma may be a decimal mark, so it comes after those that can't be
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)


class Row(NamedTuple):
    line: int  # in the file, counted from 1
    cells: list[str]


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """Return the text of a file in UTF-8 or UTF-16, without any byte-order mark. Refuse one of over `most` bytes.

    Windows editors add that mark, and PowerShell's `>` and Excel's "Unicode text" write UTF-16.
    """
    try:
        if path.stat().st_size > most:
            raise InputError(f"{path} is over the limit of {most >> 20:,} MiB for such a file")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        cause = f"line {line} has the byte {error.object[error.start]:#04x}"
        raise InputError(f"{path} is not text in UTF-8 or UTF-16 ({cause}). Save it as UTF-8.") from error
    return text.rstrip("\x1a")  # the end-of-file character of DOS


def read_head(path: Path) -> str:
    """Return the start of any file as text, only to tell what it holds. It may be binary, or cut inside a character."""
    with path.open("rb") as file:
        raw = file.read(HEAD_BYTES)
    return raw.decode(json.detect_encoding(raw), errors="replace")


def read_json_records(path: Path) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """Return "line" or "record", and the objects of JSON lines or of one JSON list, numbered from 1 in that unit."""
    text = read_text(path, MAX_JSON_BYTES)
    if re.match(r"\s*\[", text):
        return "record", _parse_json_list(text, path)
    return "line", _parse_json_lines(text, path)


def _parse_json_list(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not one whole JSON list: {brief(error)}") from error
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"{path}, record {number}: it is {record!r:.60}, but must be a JSON object")
        yield number, record


def _parse_json_lines(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = re.split("\r\n?|\n", text)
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
    for delimiter in DELIMITERS:  # numpy.savetxt separates cells by spaces
        lines_with_it = [line for line in lines if delimiter in line]
        if len(lines_with_it) > len(lines) / 2:
            return delimiter
    return ","


def _is_header(cells: list[str], names: Sequence[str]) -> bool:
    """Return whether `cells` are several, and one of them is among the column `names`, in any letter case."""
    found = {cell.strip().strip('"').lower() for cell in cells}
    return len(cells) > 1 and any(name.lower() in found for name in names)


def _header_delimiter(text: str, names: Sequence[str]) -> str | None:
    """Return the delimiter of the first line that has one of the column `names`, or None if no line near the top does.

    Counting delimiters in the other lines would go wrong, because captions are full of commas and semicolons.
    """
    for line in text[:20_000].splitlines():
        for delimiter in DELIMITERS[:-1]:  # not a space, or a title that mentions a column would count
            if _is_header(line.split(delimiter), names):
                return delimiter
    return None


def _parse_rows(text: str, delimiter: str, path: Path) -> list[Row]:
    """Return the non-empty rows of delimited `text`, without their trailing empty cells."""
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


def _without_titles(rows: list[Row], names: Sequence[str]) -> tuple[list[Row], int]:
    """Return the rows from the table's first on, and the table's width."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if _is_header(row.cells, names):
            return rows[index:], len(row.cells)

    # With no header to go by, a title is a row above the table that is narrower than most and holds no number.
    widths = Counter(len(row.cells) for row in rows)
    usual_width, _ = widths.most_common(1)[0]
    while len(rows[0].cells) < usual_width and not any(map(is_number, rows[0].cells)):
        rows.pop(0)
    return rows, max(usual_width, len(rows[0].cells))


def read_rows(path: Path, names: Sequence[str] = ()) -> list[Row]:
    """Return the rows of a delimited file, all of one width, without empty rows, empty columns or title lines.

    `names` are columns that the header is likely to have. A row with one of them sets the delimiter and the width.
    """
    text = read_text(path)
    delimiter = _header_delimiter(text, names) or _guess_delimiter(text)
    rows = _parse_rows(text, delimiter, path)
    if not rows:
        raise InputError(f"{path} is empty")

    rows, width = _without_titles(rows, names)
    for line, cells in rows:
        if len(cells) > width:
            fix = f"Put text that holds {delimiter!r} in double quotes."
            raise InputError(f"{path}, line {line}: {len(cells)} cells, but the table has {width} columns. {fix}")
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
    _, numbered_records = read_json_records(path)
    records = [record for _, record in numbered_records]
    columns: dict[str, Sequence[Any]] = {}
    for record in records:
        for key in record:
            if key not in columns:
                columns[key] = [other.get(key) for other in records]
    return columns


def _parquet_columns(path: Path) -> dict[str, Sequence[Any]]:
    """Return columns that are memory-mapped, so that a table of images may be larger than memory.

    Parquet is encoded, so mapping the file itself saves nothing. It is decoded once, into a temporary Arrow file. That
    file's name is removed at once, and its data lasts for as long as the columns do.
    """
    arrow = import_extra("pyarrow", "pyarrow", f"reading {path}")
    with tempfile.TemporaryDirectory(prefix="nanovwm-", ignore_cleanup_errors=True) as folder:
        decoded = str(Path(folder, "table.arrows"))
        try:
            _decode_parquet(path, decoded)
        except (ValueError, TypeError, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                fix = "Free some space, or set TMPDIR to another folder."
                raise SetupError(f"{path} is unpacked into {tempfile.gettempdir()}, which is full. {fix}") from error
            raise InputError(f"{path} can't be read as a table: {brief(error)}") from error
        with arrow.memory_map(decoded) as file:
            table = arrow.ipc.open_stream(file).read_all()
    return dict(zip(table.column_names, table.columns, strict=True))


def _decode_parquet(path: Path, target: str) -> None:
    """Write a parquet file, or a folder of its parts as Dask saves them, to `target` as an Arrow stream."""
    ipc = import_extra("pyarrow.ipc", "pyarrow", f"reading {path}")
    parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {path}")
    dataset = parquet.ParquetDataset(path, partitioning=None)
    with ipc.new_stream(target, dataset.schema) as writer:
        for part in dataset.files:
            with parquet.ParquetFile(part, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False):
                    if batch.schema != dataset.schema:
                        batch = batch.cast(dataset.schema)
                    writer.write_batch(batch)


def _delimited_columns(path: Path, names: Sequence[str]) -> dict[str, Sequence[Any]]:
    header, *rows = read_rows(path, names)
    for name, count in Counter(header.cells).items():
        if name and count > 1:
            raise InputError(f"{path} has two columns named {name!r:.60}. Rename one.")
    return {name: [row.cells[i] for row in rows] for i, name in enumerate(header.cells)}


def read_columns(path: Path, names: Sequence[str] = ()) -> dict[str, Sequence[Any]]:
    """Return the columns, by name, of a JSON lines file, a parquet file, or a delimited file with a header.

    A parquet file's cells stay in Arrow's format. Pass each through `plain_value` when it is needed. `names` are
    columns that the caller expects, by which a delimited file's header is found.
    """
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _json_lines_columns(path)
    if suffix == ".parquet":
        return _parquet_columns(path)
    return _delimited_columns(path, names)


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
