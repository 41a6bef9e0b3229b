"""Every scan that an output directory describes, with all that is known before any image is read."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nsaad_bids.bids.dataset import InputDataset
from nsaad_bids.bids.discovery import format_truncated_list
from nsaad_bids.bids.entities import Scan, build_scan
from nsaad_bids.cohort.ratings import ConsensusRating, compute_consensus
from nsaad_bids.derivatives.digest import ScanDigest, read_digest
from nsaad_bids.derivatives.inputs import compute_file_checksums
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.ratings import Rating
from nsaad_bids.derivatives.schema import NO_T1W, ORPHANED, ScanRecord
from nsaad_bids.derivatives.status import INPUT_CHANGED_REASON, read_stored_records, synchronize_record
from nsaad_bids.errors import DatasetError
from nsaad_bids.files import hash_json
lazy from nsaad_bids.cohort.final_masks import FinalMask

StatusList = list[tuple[DerivativePaths, ScanRecord]]


@dataclass(frozen=True, eq=False)
class CohortEntry:
    paths: DerivativePaths
    record: ScanRecord
    rating: ConsensusRating

    @property
    def scan(self) -> Scan:
        return self.paths.scan

    @property
    def name(self) -> str:
        return self.scan.name

    @property
    def included(self) -> bool:
        """Whether it counts in the cohort's maps, loads and final table."""
        return self.record.ok and self.rating.included

    @property
    def origin(self) -> str:
        return "amended" if self.rating.is_amended else "edited" if self.record.edited else "automatic"

    @cached_property
    def checksum(self) -> str:
        """Changes whenever anything that is derived from this entry would."""
        return hash_json([self.record.checksum, repr(self.rating)])

    @cached_property
    def digest(self) -> ScanDigest:
        """Only for an entry whose status is ok."""
        return read_digest(self.paths, self.record)

    @property
    def final(self) -> FinalMask:
        """A new object on each access, which holds its images until it is discarded."""
        return FinalMask(self)

    def validate_amendments(self, rating: Rating) -> None:
        """Raise `DatasetError` if a rating of the present mask names a label that the scan does not have."""
        if not (any(rating.amendments) and rating.is_current(self.record)):
            return
        findings = self.digest.findings if self.record.ok else []
        for labels, kind in zip(rating.amendments, ("finding", "candidate"), strict=True):
            known_labels = {each["label"] for each in findings if each["candidate"] == (kind == "candidate")}
            if unknown := set(labels) - known_labels:
                raise DatasetError(f"a rating names {kind} {min(unknown)}, which {self.name} does not have")


def build_entries(statuses: StatusList, ratings: Mapping[str, Sequence[Rating]]) -> list[CohortEntry]:
    return [
        CohortEntry(paths, record, compute_consensus(record, ratings.get(paths.scan.name, ())))
        for paths, record in statuses
    ]


def read_cohort_statuses(
    output_directory: Path, dataset: InputDataset, scans: Sequence[Scan], thread_count: int, *, dry_run: bool
) -> StatusList:
    """Return the status of `scans`, of other scans with outputs, and of subjects with neither."""
    scans_by_name = {scan.name: scan for scan in reversed(scans)}
    statuses, processed_names = [], set()
    for paths, record in read_stored_records(output_directory, dataset.root):
        stored = paths.scan
        processed_names.add(stored.name)
        has_input = (
            os.path.lexists(stored.path) and build_scan(dataset.root, stored.source).name == stored.name
        )
        if has_input or (dataset.is_single_file and stored.name not in scans_by_name):
            scans_by_name[stored.name] = stored
        elif stored.name not in scans_by_name:
            statuses.append((paths, record.with_status(ORPHANED, "its input is no longer in the dataset")))
    input_paths = [scan.path for name, scan in scans_by_name.items() if name in processed_names]
    checksums = compute_file_checksums(input_paths, output_directory, thread_count, update_cache=not dry_run)
    for scan in scans_by_name.values():
        paths = DerivativePaths(output_directory, scan)
        statuses.append((paths, synchronize_record(paths, checksums.get(scan.path, ""), dry_run=dry_run)))
    for label in dataset.list_subject_labels() - {paths.scan.entities["sub"] for paths, _ in statuses}:
        paths = DerivativePaths(output_directory, Scan(dataset.root, "", {"sub": label}))
        statuses.append((paths, ScanRecord(status=NO_T1W, reason="the subject has no selected T1w scan")))
    return sorted(statuses, key=lambda status: (status[0].scan.subject, status[0].scan.name))


@dataclass(frozen=True, eq=False)
class Cohort:
    entries: list[CohortEntry]
    reviewed: bool
    participant_columns: dict[str, dict[str, str]] = field(default_factory=dict)
    """The cells of --report-columns, by subject label."""
    truths: dict[str, Path] = field(default_factory=dict)
    """The ground-truth masks, by scan name."""

    @cached_property
    def notices(self) -> list[str]:
        """What a reader must know before comparing the scans. Pages show it, so it has no absolute path."""
        notices = [
            f"The scans come from different {description}, so their results are not comparable: "
            f"{', '.join(f'{count} from {value}' for value, count in counts.most_common())}. {advice}"
            for description, (get_value, advice) in _COMPARED_PROPERTIES.items()
            if len(counts := self._count_values(get_value)) > 1
        ]
        if names := [entry.name for entry in self.entries if entry.record.reason == INPUT_CHANGED_REASON]:
            notices.append(
                f"The input has changed since it was processed: {format_truncated_list(names)}. These scans "
                "are left out. Run participant; it keeps their edited and accepted masks in superseded/."
            )
        if names := [
            entry.name for entry in self.entries if entry.record.ok and not entry.record.fingerprint
        ]:
            notices.append(
                f"Corrected in place since the last run: {format_truncated_list(names)}. Masks and tables "
                "follow the corrections. Run participant to renew their registration and other images."
            )
        if orphans := [entry for entry in self.entries if entry.record.status == ORPHANED]:
            notices.append(self._describe_orphans(orphans))
        return notices

    def _count_values(self, get_value: Callable[[ScanRecord], str | None]) -> Counter[str]:
        return Counter(filter(None, (get_value(entry.record) for entry in self.entries if entry.record.ok)))

    def _describe_orphans(self, orphans: Sequence[CohortEntry]) -> str:
        remaining_subjects = {entry.scan.subject for entry in self.entries if entry.record.status != ORPHANED}
        targets: dict[str, None] = {}
        for entry in orphans:
            if (subject := entry.scan.subject) in remaining_subjects:
                targets[f"the files of {entry.name} in {subject}/"] = None
            else:
                targets[f"{subject}/ and {subject}.html"] = None
        names = [entry.name for entry in orphans]
        return (
            f"No longer in the input, and left out: {format_truncated_list(names)}. "
            f"To remove their outputs, brain images included, delete {format_truncated_list(list(targets))} "
            "from the output directory, and run summary."
        )


_RERUN_ADVICE = (
    "Run participant again to update them. After an upgrade a rated scan keeps its results, "
    "until its desc-anomaly_mask.nii.gz is deleted."
)
_COMPARED_PROPERTIES: dict[str, tuple[Callable[[ScanRecord], str | None], str]] = {
    "models": (
        lambda record: f"{record.model_id} ({'built-in' if record.builtin_model else record.method})",
        _RERUN_ADVICE,
    ),
    "pipeline versions": (
        lambda record: f"{record.version} (pipeline {record.pipeline_version})",
        _RERUN_ADVICE,
    ),
    "false-alarm rates": (
        lambda record: f"{record.false_alarm_rate:g}" if record.false_alarm_rate else None,
        _RERUN_ADVICE,
    ),
    "combinations of contrasts": (
        lambda record: "+".join(record.contrasts),
        "A FLAIR or T2w changes the volume. `participant --ignore flair t2w` uses the T1w alone.",
    ),
}
