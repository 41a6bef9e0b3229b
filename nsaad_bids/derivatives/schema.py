"""The stored formats of one scan: its status record, and the columns of its tables.

The keys and columns are public, so each is spelled here and none derives from a Python identifier.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.files import hash_json, serialize_json
lazy from nsaad_bids.methods.results import SupervoxelPair

OK, REFUSED, FAILED = "ok", "refused", "failed"
MISSING, CONTROL, ORPHANED, NO_T1W = "missing", "control", "orphaned", "no_t1w"
"""The statuses of a scan without a current result."""
EDITED_IN_PLACE, EDITED_FROM_DIRECTORY = "in place", "folder"


@dataclass(frozen=True, kw_only=True)
class ScanRecord:
    """The status of one scan, which is stored as the sidecar of its mask. docs/outputs.md has each field."""

    status: str
    reason: str | None = None
    sources: tuple[str, ...] = ()
    """BIDS URIs of the input images, the T1w first."""
    model_id: str | None = None
    builtin_model: bool = False
    method: str | None = None
    template: str = ""
    false_alarm_rate: float | None = None
    contrasts: tuple[str, ...] = ("T1w",)
    p_value_contrasts: tuple[str, ...] = ("T1w",)

    edited: str | None = None
    edited_by: str | None = None
    edited_file_checksum: str | None = None
    """Of the file that --edited supplied."""
    finding_count: int | None = None
    volume_ml: float | None = None
    automatic_volume_ml: float | None = None
    """None if there is no automatic mask."""
    added_ml: float | None = None
    """The volume that the edit added to the automatic mask."""
    brain_ml: float | None = None
    volumes_ml: dict[str, float] | None = None
    """The columns of summary_volumes.tsv, stored so that the summary opens no image."""
    score: float | None = None
    p_value: float | None = None

    match: float | None = None
    contrast: float | None = None
    coverage: float | None = None
    stripped: bool | None = None
    warnings: tuple[str, ...] = ()
    qc_warnings: tuple[str, ...] = ()
    """The quality warnings, and other reasons for a closer review."""

    input_file_checksum: str | None = None
    input_checksum: str | None = None
    """Of the T1w's voxels and affine. It identifies the scan that human work belongs to."""
    mask_checksum: str | None = None
    """SHA-256 of the mask file. Ratings refer to it."""
    mask_voxel_checksum: str | None = None
    template_mask_checksum: str | None = None
    outlines_checksum: str | None = None
    """Changes with the labels of the findings and candidates, which a rating's amendments refer to."""
    files: tuple[str, ...] = ()
    version: str = ""
    pipeline_version: int = 0
    """0 for a record of release 0.1."""
    fingerprint: str = ""
    """The hash of all that the results were computed from. Empty if they must be computed again."""

    @property
    def ok(self) -> bool:
        return self.status == OK

    @cached_property
    def checksum(self) -> str:
        return hash_json(_to_fields(self))

    def with_status(self, status: str, reason: str) -> ScanRecord:
        return replace(self, status=status, reason=reason)


SIDECAR_KEYS = {
    "Status": "status",
    "Reason": "reason",
    "Sources": "sources",
    "ModelId": "model_id",
    "BuiltInModel": "builtin_model",
    "Method": "method",
    "Template": "template",
    "FalseAlarmRate": "false_alarm_rate",
    "Contrasts": "contrasts",
    "PValueContrasts": "p_value_contrasts",
    "Edited": "edited",
    "EditedBy": "edited_by",
    "EditedFileChecksum": "edited_file_checksum",
    "Findings": "finding_count",
    "VolumeMl": "volume_ml",
    "AutomaticVolumeMl": "automatic_volume_ml",
    "AddedMl": "added_ml",
    "BrainMl": "brain_ml",
    "VolumesMl": "volumes_ml",
    "Score": "score",
    "PValue": "p_value",
    "Doubts": "qc_warnings",
    "InputFileChecksum": "input_file_checksum",
    "InputChecksum": "input_checksum",
    "MaskChecksum": "mask_checksum",
    "MaskVoxelChecksum": "mask_voxel_checksum",
    "TemplateMaskChecksum": "template_mask_checksum",
    "OutlinesChecksum": "outlines_checksum",
    "Files": "files",
    "Version": "version",
    "PipelineVersion": "pipeline_version",
    "Fingerprint": "fingerprint",
}
QUALITY_KEYS = {
    "Match": "match",
    "Contrast": "contrast",
    "Coverage": "coverage",
    "Stripped": "stripped",
    "Warnings": "warnings",
}
MASK_DESCRIPTION = "1 where there is a finding. A scan that was refused or failed has no mask."


def _to_fields(record: ScanRecord) -> dict[str, Any]:
    fields = {"Description": MASK_DESCRIPTION, "Type": "Lesion"}
    fields |= {key: getattr(record, attribute) for key, attribute in SIDECAR_KEYS.items()}
    quality = {key: getattr(record, attribute) for key, attribute in QUALITY_KEYS.items()}
    # The BIDS validator accepts no null for SpatialReference.
    reference = {"SpatialReference": record.sources[0]} if record.ok else {}
    return fields | reference | {"Quality": quality if record.ok else {}}


def serialize_record(record: ScanRecord) -> str:
    return serialize_json(_to_fields(record))


def read_record(paths: DerivativePaths) -> ScanRecord | None:
    """Return the stored record, or None if it is absent or damaged. Unknown keys are ignored."""
    try:
        fields = json.loads(paths.sidecar.read_bytes())
        values: dict[str, Any] = {
            attribute: tuple(source[key]) if isinstance(source[key], list) else source[key]
            for source, keys in ((fields, SIDECAR_KEYS), (fields["Quality"], QUALITY_KEYS))
            for key, attribute in keys.items()
            if key in source
        }
        return ScanRecord(**values) if values["sources"] else None
    except OSError, ValueError, TypeError, KeyError:
        return None


Columns = dict[str, dict[str, Any]]
"""The JSON description of each column of a table, in order."""

# BIDS defines these two, with which the table of each label image starts.
LABEL_COLUMNS = ("index", "name")
FINDING_COLUMNS: Columns = {
    "side": {"Description": "The subject's left or right, or both"},
    "volume_ml": {"Description": "Volume in native space", "Units": "mL"},
    **{
        f"{axis}_{space}_mm": {"Description": f"Centroid in {space} space, RAS+", "Units": "mm"}
        for space in ("native", "template")
        for axis in "xyz"
    },
    "regions": {"Description": "The regions that contain most of it, the largest first", "Delimiter": ";"},
    "intensity": {"Description": "Darker or brighter than normal"},
    "score": {"Description": "The peak anomaly score. Higher is more abnormal"},
    "p_value": {"Description": "The fraction of healthy subjects expected to score as high anywhere"},
}
PAIR_COLUMNS: Columns = {
    "score": {"Description": "The pair's distance outside the boundary of its one-class SVM"},
    "abnormal": {"Description": "The classification of the pair: true or false"},
}


def build_pair_row(pair: SupervoxelPair) -> dict[str, Any]:
    return {"index": pair.label, "name": f"pair {pair.label}", "score": pair.score, "abnormal": pair.abnormal}
