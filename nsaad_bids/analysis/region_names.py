"""Read the label tables that atlases are published with."""

import re
from collections import Counter
from pathlib import Path

from nsaad_bids.errors import DatasetError
from nsaad_bids.tabular import MAX_TABLE_BYTES, NUMBER_PATTERN, read_table, read_text

DELIMITERS = "|\t;,"
"""The field separators of a .txt table, by precedence. Without any of them, it is white space."""
INDEXED_LINE = re.compile(rf'"?(\d{{1,9}}(?:\.\d*)?(?:[eE]\+?0\d)?)"?([\s{DELIMITERS}].*)?')


def get_image_stem(path: Path) -> str:
    return re.sub(r"\.nii(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def find_label_table(image_path: Path) -> Path | None:
    """Return the .tsv or .txt file beside an atlas. MRIcron's atlases name it ``<stem>.nii.txt``."""
    paths = (image_path.with_name(get_image_stem(image_path) + end) for end in (".tsv", ".txt", ".nii.txt"))
    return next((path for path in paths if path.exists()), None)


def read_region_names(path: Path) -> dict[int, str]:
    """Return a distinct name for each index of a label table, or raise DatasetError."""
    rows = _read_tsv_rows(path) if path.suffix == ".tsv" else _read_text_rows(path)
    index, count = max(Counter(row[0] for row in rows).items(), key=lambda item: item[1], default=(0, 0))
    if count > 1:
        raise DatasetError(f"{path} has {count} rows with the index {index}")
    # Many atlases give a region and its contralateral homologue one name.
    name_counts = Counter(name for _, name, _ in rows)
    return {
        index: f"{name} {hemisphere or index}" if name_counts[name] > 1 else name
        for index, name, hemisphere in rows
        if name
    }


def _read_tsv_rows(path: Path) -> list[tuple[int, str, str]]:
    rows = [{column.casefold(): cell for column, cell in row.items()} for row in read_table(path, "index")]
    try:
        return [(round(float(row["index"])), row["name"], row.get("hemisphere", "")) for row in rows]
    except (KeyError, ValueError, OverflowError) as error:
        raise DatasetError(f"{path} needs a number under index and a name under name in each row") from error


def _read_text_rows(path: Path) -> list[tuple[int, str, str]]:
    """Parse lines of an index and a name, as in the tables of MRIcron, FreeSurfer and ITK-SNAP.

    Lines above the first index are headings. A file without any index lists the names of labels 1, 2, ...
    """
    lines = [
        (line_number, line.strip())
        for line_number, line in enumerate(read_text(path, MAX_TABLE_BYTES).splitlines(), start=1)
        if line.strip(f"{DELIMITERS} ") and not line.lstrip().startswith("#")
    ]
    matches = [(number, INDEXED_LINE.fullmatch(line)) for number, line in lines]
    first_number = next((number for number, match in matches if match), None)
    if first_number is None and not any(re.search(r"[|\t]", line) for _, line in lines):
        return [(index, line, "") for index, (_, line) in enumerate(lines, start=1)]
    for line_number, match in matches:
        if line_number > (first_number or 0) and not match:
            raise DatasetError(f"{path}, line {line_number}: the line does not start with a label index")
    indices = [round(float(match[1])) for _, match in matches if match]
    names = _parse_names([(match[2] or "").lstrip(" ") for _, match in matches if match])
    return [(index, name, "") for index, name in zip(indices, names, strict=True)]


def _parse_names(remainders: list[str]) -> list[str]:
    """Extract the names from what follows each index: the most descriptive field that is not a number."""
    quoted = [re.search(r'"([^"]*)"', text) for text in remainders]
    if all(quoted):
        return [match[1].strip() for match in quoted if match]
    delimiter = next((mark for mark in DELIMITERS if any(text.startswith(mark) for text in remainders)), None)
    rows = [[cell.strip().strip('"') for cell in text.split(delimiter)] for text in remainders]
    if delimiter is None:
        # Codes or colours follow the name in every row; a number within a name does not.
        while all(len(row) > 1 and NUMBER_PATTERN.fullmatch(row[-1]) for row in rows):
            rows = [row[:-1] for row in rows]
        return [" ".join(row) for row in rows]
    rows = [["" if NUMBER_PATTERN.fullmatch(cell) else cell for cell in row] for row in rows]
    lengths: Counter[int] = Counter()
    for row in rows:
        lengths.update(dict(enumerate(map(len, row))))
    column = lengths.most_common(1)[0][0]
    return [row[column] if column < len(row) else "" for row in rows]
