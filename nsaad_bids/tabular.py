"""Read the small text files that users supply (TSV and JSON), and write TSV tables."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nsaad_bids.errors import DatasetError

# Enough for 50,000 subjects with 100 columns.
MAX_TABLE_BYTES = 2**25
MAX_JSON_BYTES = 2**20
MISSING = "n/a"
FORMULA_PREFIXES = ("=", "+", "-", "@")
NUMBER_PATTERN = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise DatasetError(f"{path} is over the limit of {max_bytes // 2**20} MB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise DatasetError(f"{path} must contain one JSON object")
    return content


def read_table(path: Path, key_column: str) -> list[dict[str, str]]:
    """Return the rows of a TSV file, without padding or blank rows.

    The header is the first row that contains `key_column`, in any letter case.
    """
    reader = csv.reader(io.StringIO(read_text(path, MAX_TABLE_BYTES), newline=""), "excel-tab", strict=True)
    header: list[str] = []
    rows = []
    line_number = 1
    try:
        for raw_cells in reader:
            if any(map(_spans_cells, raw_cells)):
                raise csv.Error
            cells = [cell.strip() for cell in raw_cells]
            if not header:
                header = _parse_header(cells, key_column, path)
            elif any(cells[len(header) :]):
                raise DatasetError(f"{path}, line {line_number}: more cells than the header's {len(header)}")
            elif any(cells):
                rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise DatasetError(f"{path}, line {line_number}: a quotation mark is unpaired") from error
    if not header:
        raise DatasetError(f"{path} has no {key_column} column")
    return rows


def _spans_cells(cell: str) -> bool:
    """Whether two unpaired quotation marks, such as ditto marks, have merged other cells into this one."""
    return "\t" in cell and (cell[0] == "\t" or "\n" in cell or "\r" in cell)


def _parse_header(cells: list[str], key_column: str, path: Path) -> list[str]:
    """Return the column names, or an empty list if the row is a title above them."""
    normalized = ["_".join(cell.casefold().split()) for cell in cells]
    if key_column not in normalized:
        if len(cells) == 1 and key_column in normalized[0]:
            raise DatasetError(f"{path} is not tab-separated. Save it with tabs between the columns.")
        return []
    if duplicates := [name for name, count in Counter(normalized).items() if name and count > 1]:
        raise DatasetError(f"{path} has two columns named {duplicates[0]}")
    return [key_column if name == key_column else cell for name, cell in zip(normalized, cells, strict=True)]


def serialize_table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Return TSV text. None and absent cells become n/a, and text is escaped against formula injection."""
    text = io.StringIO()
    writer = csv.writer(text, "excel-tab", lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "" if value is None else " ".join(str(value).split())
    if text.startswith(FORMULA_PREFIXES) and not NUMBER_PATTERN.fullmatch(text):
        return f"'{text}"
    return text or MISSING
