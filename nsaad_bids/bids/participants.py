"""participants.tsv: the columns that reports may contain, and the selection of controls."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from nsaad_bids.bids.discovery import format_truncated_list
from nsaad_bids.errors import DatasetError, NoScansError, OptionError
from nsaad_bids.tabular import MISSING, read_table

logger = logging.getLogger(__name__)

DEFAULT_CONTROL_RULE = "group=control"
ALL_SUBJECTS = "all"
ID_COLUMN = "participant_id"
# Marks a log record that quotes the table's cells, which must not reach the log file in the output directory.
TERMINAL_ONLY = {"is_terminal_only": True}

RowsByLabel = dict[str, list[dict[str, str]]]


def read_participant_columns(root: Path, columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the cells of `columns` by subject label. Raises `OptionError` for an unknown column.

    Where a subject has several rows, as for several sessions, a column in which they differ is omitted.
    """
    if not columns:
        return {}
    path = root / "participants.tsv"
    rows_by_label = _read_rows_by_label(path)
    spellings = _get_column_spellings(rows_by_label)
    if unknown := [column for column in columns if _normalize(column) not in spellings]:
        raise OptionError(
            f"--report-columns: {path} has no column {unknown[0]}. "
            f"It has: {', '.join(spellings.values()) or 'none'}."
        )
    names = [spellings[_normalize(column)] for column in columns]
    return {
        label: {
            name: rows[0][name]
            for name in names
            if name in rows[0] and all(row.get(name) == rows[0][name] for row in rows)
        }
        for label, rows in rows_by_label.items()
    }


def select_control_labels(root: Path, rule: str, subjects: Collection[str]) -> set[str]:
    """Return the labels that ``COLUMN=VALUE[,VALUE]`` selects, in the letter case of `subjects`."""
    path = root / "participants.tsv"
    advice = "Select the healthy subjects with --controls COLUMN=VALUE, or with --controls all."
    rows_by_label = _read_rows_by_label(path)
    if not rows_by_label:
        raise NoScansError(f"{path} is missing or empty, so the controls are unknown. {advice}")
    column, _, values = rule.partition("=")
    control_values = set(map(_normalize, values.split(",")))
    values_by_subject = _get_values_by_subject(rows_by_label, column, subjects)
    if values_by_subject.pop("", set()) & control_values:
        raise DatasetError(f"{path} has a row with {rule} and no {ID_COLUMN}")
    for subject, subject_values in values_by_subject.items():
        if len(subject_values) > 1:
            conflict = " and ".join(sorted(subject_values))
            raise DatasetError(f"{path} lists sub-{subject} more than once, with {column} {conflict}")
    controls = {subject for subject, own_values in values_by_subject.items() if own_values <= control_values}
    if not controls:
        logger.info("%s has: %s.", path.name, _format_columns(rows_by_label), extra=TERMINAL_ONLY)
        raise NoScansError(f"no row of {path} has {rule}. {advice}")
    # A control with a mistyped value would otherwise be dropped unnoticed.
    other_values = (
        value for own_values in values_by_subject.values() for value in own_values - control_values
    )
    if counts := [f"{value} ({count})" for value, count in Counter(other_values).most_common()]:
        logger.info(
            "Not controls, by their %s: %s.", column, format_truncated_list(counts), extra=TERMINAL_ONLY
        )
    return controls


def _read_rows_by_label(path: Path) -> RowsByLabel:
    rows_by_label: RowsByLabel = {}
    for row in read_table(path, ID_COLUMN) if path.exists() or path.is_symlink() else ():
        label = row.pop(ID_COLUMN, "")
        rows_by_label.setdefault(label[4:] if label.casefold().startswith("sub-") else label, []).append(row)
    return rows_by_label


def _get_column_spellings(rows_by_label: RowsByLabel) -> dict[str, str]:
    names = {name: None for rows in rows_by_label.values() for row in rows for name in row}
    return {_normalize(name): name for name in names}


def _get_values_by_subject(
    rows_by_label: RowsByLabel, column: str, subjects: Collection[str]
) -> dict[str, set[str]]:
    name = _get_column_spellings(rows_by_label).get(_normalize(column), "")
    spellings = {subject.casefold(): subject for subject in subjects}
    values: dict[str, set[str]] = {}
    for label, rows in rows_by_label.items():
        subject = label if label in subjects else spellings.get(label.casefold(), label)
        values.setdefault(subject, set()).update(_normalize(row.get(name) or MISSING) for row in rows)
    return values


def _normalize(text: str) -> str:
    """Remove letter case, the Unicode encoding of accents, and the ``.0`` that pandas appends to integers."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", text).strip().casefold())


def _format_columns(rows_by_label: RowsByLabel) -> str:
    values: dict[str, dict[str, None]] = {}
    for row in (row for rows in rows_by_label.values() for row in rows):
        for name, cell in row.items():
            values.setdefault(name, {})[cell or MISSING] = None
    columns = [f"{name} ({format_truncated_list(list(cells))})" for name, cells in values.items()]
    return "; ".join(columns) or f"only {ID_COLUMN}"
