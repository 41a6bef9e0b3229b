"""The rating file format, and the ratings that an output directory stores."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from nsaad_bids.derivatives.paths import RATINGS_FILE, get_lock_path
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.errors import DatasetError
from nsaad_bids.files import acquire_lock, update_file
from nsaad_bids.tabular import MISSING, read_table, serialize_table

ACCEPTED, TO_EDIT, REJECTED, UNREVIEWED = MARKS = ("accepted", "edit", "rejected", "unreviewed")
"""The last one withdraws the rater's earlier rating."""
RATING_COLUMNS = (
    *("scan", "rater", "mark", "dropped", "added", "marked_at"),
    *("mask_checksum", "outlines_checksum", "input_checksum", "settles"),
)
UNKNOWN_TIME = datetime.min.replace(tzinfo=UTC)

Amendments = tuple[tuple[int, ...], tuple[int, ...]]
"""The labels of the findings to drop, and of the candidates to add."""


@dataclass(frozen=True)
class Rating:
    """One rater's decision on one mask."""

    scan: str
    rater: str
    mark: str
    dropped: tuple[int, ...]
    added: tuple[int, ...]
    marked_at: str
    """An ISO 8601 time."""
    mask_checksum: str
    outlines_checksum: str
    input_checksum: str = ""
    settles: bool = False
    """Whether it overrides the earlier ratings of all raters."""

    @property
    def amendments(self) -> Amendments:
        return (self.dropped, self.added) if self.mark == ACCEPTED else ((), ())

    @property
    def time(self) -> datetime:
        try:
            time = datetime.fromisoformat(self.marked_at)
        except ValueError:
            return UNKNOWN_TIME
        return time if time.tzinfo else time.replace(tzinfo=UTC)

    def is_for_input(self, record: ScanRecord) -> bool:
        return not (self.input_checksum and record.input_checksum) or (
            self.input_checksum == record.input_checksum
        )

    def is_current(self, record: ScanRecord) -> bool:
        """Whether it rates the record's mask. Two runs can give one mask with different candidates."""
        has_same_labels = not any(self.amendments) or self.outlines_checksum == record.outlines_checksum
        has_same_mask = self.mask_checksum == (record.mask_checksum or "")
        return has_same_mask and has_same_labels and self.is_for_input(record)

    def __str__(self) -> str:
        changes = zip(("without", "with"), self.amendments, strict=True)
        words = [f"{word} {_format_labels(labels)}" for word, labels in changes if labels]
        return " ".join([f"{self.rater}: {self.mark}", *words, *["(settles)"] * self.settles])


def read_rating_files(paths: Sequence[Path]) -> list[Rating]:
    """Read and validate the files of --review. A file without rater names is a rater of its own."""
    ratings = []
    for number, path in enumerate(paths, start=1):
        is_name_shared = sum(other.name == path.name for other in paths) > 1
        for rating in _read_ratings(path, f"{path.name} ({number})" if is_name_shared else path.name):
            validate_rating(rating, f"{path}, {rating.scan}")
            ratings.append(rating)
    return ratings


def validate_rating(rating: Rating, location: str) -> None:
    """Detect the cells that a spreadsheet has converted, which would change the outcome of a merge."""
    if rating.mark not in MARKS:
        raise DatasetError(f"{location}: the mark is {rating.mark!r}, not one of {', '.join(MARKS)}")
    if rating.marked_at and rating.time == UNKNOWN_TIME:
        raise DatasetError(
            f"{location}: marked_at is {rating.marked_at!r}, not a time such as 2026-01-31T09:00:00Z"
        )
    for checksum in (rating.mask_checksum, rating.outlines_checksum, rating.input_checksum):
        if not re.fullmatch("([0-9a-f]{64})?", checksum):
            raise DatasetError(f"{location}: {checksum!r} is not a checksum of 64 hexadecimal digits")


def read_stored_ratings(output_directory: Path) -> dict[str, list[Rating]]:
    """Return every rating that the directory has received, by scan name."""
    path = output_directory / RATINGS_FILE
    ratings: dict[str, list[Rating]] = {}
    for rating in _read_ratings(path, path.name) if path.exists() else ():
        ratings.setdefault(rating.scan, []).append(rating)
    return ratings


def merge_ratings(
    stored: Mapping[str, Sequence[Rating]], additions: Iterable[Rating], records: Mapping[str, ScanRecord]
) -> dict[str, list[Rating]]:
    """Return the union of the ratings. One that names no input is bound to the input of its scan's record."""
    unique: dict[Rating, Rating] = {}
    for rating in (*(rating for ratings in stored.values() for rating in ratings), *additions):
        if not rating.input_checksum and rating.scan in records:
            rating = replace(rating, input_checksum=records[rating.scan].input_checksum or "")
        # The first binding holds, so a file that is applied again cannot move a rating to a new input.
        unique.setdefault(replace(rating, input_checksum=""), rating)
    merged: dict[str, list[Rating]] = {}
    for rating in unique.values():
        merged.setdefault(rating.scan, []).append(rating)
    return merged


def store_ratings(
    output_directory: Path, additions: Iterable[Rating], records: Mapping[str, ScanRecord]
) -> dict[str, list[Rating]]:
    """Merge `additions` into the directory's rating file, and return all its ratings."""
    with acquire_lock(get_lock_path(output_directory, "ratings")):
        stored = read_stored_ratings(output_directory)
        merged = merge_ratings(stored, additions, records)
        if merged != stored:
            rows = (_build_row(rating) for ratings in merged.values() for rating in ratings)
            update_file(output_directory / RATINGS_FILE, serialize_table(RATING_COLUMNS, rows))
    return merged


def _read_ratings(path: Path, default_rater: str) -> list[Rating]:
    ratings = []
    for row in read_table(path, "scan"):
        cells = {
            "_".join(name.casefold().split()): "" if cell == MISSING else cell for name, cell in row.items()
        }
        if "mark" not in cells and "mask_checksum" in cells:
            raise DatasetError(f"{path} has no mark column. Save the ratings from summary.html.")
        if cells.get("mark"):
            ratings.append(_parse_row(cells, f"{path}, {cells.get('scan')}", default_rater))
    return ratings


def _parse_row(cells: Mapping[str, str], location: str, default_rater: str) -> Rating:
    if (mark := cells["mark"].casefold()) not in MARKS:
        raise DatasetError(f"{location}: the mark is {cells['mark']!r}, not one of {', '.join(MARKS)}")
    if "mask_checksum" not in cells:
        raise DatasetError(f"{location}: there is no mask_checksum. Save the ratings from summary.html.")
    if (settles := cells.get("settles", "").casefold()) not in ("", "true", "false"):
        raise DatasetError(f"{location}: settles is {cells['settles']!r}, not true or false")
    return Rating(
        scan=cells.get("scan", ""),
        rater=cells.get("rater") or default_rater,
        mark=mark,
        dropped=_parse_labels(cells.get("dropped", ""), location),
        added=_parse_labels(cells.get("added", ""), location),
        marked_at=cells.get("marked_at", ""),
        mask_checksum=cells["mask_checksum"].casefold(),
        outlines_checksum=cells.get("outlines_checksum", "").casefold(),
        input_checksum=cells.get("input_checksum", "").casefold(),
        settles=settles == "true",
    )


def _build_row(rating: Rating) -> dict[str, str | bool]:
    return {
        "scan": rating.scan,
        "rater": rating.rater,
        "mark": rating.mark,
        "dropped": _format_labels(rating.dropped),
        "added": _format_labels(rating.added),
        "marked_at": rating.marked_at,
        "mask_checksum": rating.mask_checksum,
        "outlines_checksum": rating.outlines_checksum,
        "input_checksum": rating.input_checksum,
        "settles": rating.settles,
    }


def _parse_labels(cell: str, location: str) -> tuple[int, ...]:
    # pandas saves an integer column with missing values as 2.0.
    words = cell.replace(",", " ").split()
    if not all(re.fullmatch(r"[0-9]{1,5}(\.0)?", word) for word in words):
        raise DatasetError(f"{location}: {cell!r} is not a list of numbers, such as 2 3")
    return tuple(sorted({int(float(word)) for word in words}))


def _format_labels(labels: Sequence[int]) -> str:
    return " ".join(map(str, labels))
