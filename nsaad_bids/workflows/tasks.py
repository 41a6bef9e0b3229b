"""The input of each nipype node. These records are small, because every node carries a pickled copy."""

from dataclasses import dataclass
from pathlib import Path

from nsaad_bids.bids.entities import Scan
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import CONTROL, ScanRecord
from nsaad_bids.execution.task import TaskResult
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.reports.formatting import format_count


@dataclass(frozen=True, eq=False)
class ScanTask:
    paths: DerivativePaths
    record: ScanRecord
    """The fields that are known before the scan is read."""
    model_directory: Path
    edited_mask: Path | None = None
    """A file of --edited that has not been applied yet."""

    @property
    def scan(self) -> Scan:
        return self.paths.scan


@dataclass(frozen=True, eq=False)
class ControlTask:
    scan: Scan
    file_checksum: str
    config: ModelConfig
    template: Path | None
    array_path: Path
    """The cache of the prepared control. Its name is a hash of all that the array depends on."""

    @property
    def checksum_path(self) -> Path:
        """Holds the checksum of the scan's voxels, and is written after the array."""
        return self.array_path.with_suffix(".txt")


@dataclass(frozen=True, eq=False)
class ModelTask:
    controls: tuple[ControlTask, ...]
    config: ModelConfig
    template: Path | None
    model_directory: Path
    output_directory: Path
    fingerprint: str


def build_scan_result(record: ScanRecord, note: str = "") -> TaskResult:
    """Return the result whose message is the scan's line in the terminal, and whose value is `record`."""
    if not record.ok:
        message = "skipped: the model was trained on it" if record.status == CONTROL else record.reason
        return TaskResult(record.status, message or "", record)
    message = "clear"
    if record.finding_count:
        message = f"{format_count(record.finding_count, 'finding')}, {record.volume_ml:.1f} ml"
    notes = ["your own mask, kept as it is"] * bool(record.edited) + [note] * bool(note)
    message += f" ({'; '.join(notes)})" if notes else ""
    message += f". Quality warning: {' '.join(record.warnings)}" if record.warnings else ""
    return TaskResult(record.status, message, record)
