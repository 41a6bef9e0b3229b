"""A cache of what the summary needs of one scan, so that it opens no image."""

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

lazy import numpy as np

from nsaad_bids.derivatives.paths import MASK_ENDING, DerivativePaths, get_sidecar_path
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.errors import DatasetError, ScanRefused
from nsaad_bids.tabular import MISSING, read_table
lazy from nsaad_bids.imaging.nifti import read_image
lazy from nsaad_bids.imaging.volume import Grid, Volume

EncodedMask = dict[str, Any]
UNEXAMINED_ENDING = "desc-unexamined_mask.nii.gz"
BRAIN_ENDING = "desc-preproc_T1w.nii.gz"


@dataclass(frozen=True)
class ScanDigest:
    findings: list[dict[str, Any]]
    """The findings and then the candidates, each from `build_finding_summary`."""
    qc_warnings: list[str]
    template_mask: EncodedMask
    uncovered_mask: EncodedMask | None = None
    """The template's voxels that were not examined. None if they are unknown."""
    overview: list[Any] = field(default_factory=list)
    """Thumbnails through the whole mask."""


DIGEST_KEYS = {
    "findings": "findings",
    "doubts": "qc_warnings",
    "template_mask": "template_mask",
    "uncovered_mask": "uncovered_mask",
    "overview": "overview",
}


def serialize_digest(digest: ScanDigest) -> str:
    fields = {key: getattr(digest, attribute) for key, attribute in DIGEST_KEYS.items()}
    return json.dumps(fields, separators=(",", ":"))


def read_digest(paths: DerivativePaths, record: ScanRecord) -> ScanDigest:
    """Return the stored digest or, if it is lost, one rebuilt from the results, without thumbnails."""
    try:
        fields = json.loads(paths.digest.read_bytes())
        return ScanDigest(
            **{attribute: fields[key] for key, attribute in DIGEST_KEYS.items() if key in fields}
        )
    except OSError, ValueError, TypeError:
        return rebuild_digest(paths, record)


def rebuild_digest(paths: DerivativePaths, record: ScanRecord) -> ScanDigest:
    findings = []
    for image, is_candidate in ((paths.labels, False), (paths.candidates, True)):
        if image.exists() or not is_candidate:
            rows = read_table(get_sidecar_path(image, ".tsv"), "index")
            findings += [build_finding_summary(row, is_candidate) for row in rows]

    def read_template_image(ending: str) -> Volume:
        path = paths.get_template_path(record.template, ending)
        try:
            return read_image(path).volume
        except ScanRefused as error:
            raise DatasetError(f"{path}: {error}. Delete it, and run participant again.") from error

    uncovered_mask = None
    if paths.get_template_path(record.template, UNEXAMINED_ENDING).exists():
        uncovered_mask = encode_mask(read_template_image(UNEXAMINED_ENDING))
    template_mask = encode_mask(read_template_image(MASK_ENDING))
    return ScanDigest(findings, list(record.qc_warnings), template_mask, uncovered_mask)


def build_finding_summary(row: dict[str, Any], is_candidate: bool) -> dict[str, Any]:
    """Convert a row of the table of findings, as built or as read back, to the form that pages use."""
    cells = {name: None if cell == MISSING else cell for name, cell in row.items()}
    return {
        "label": int(row["index"]),
        "side": row["side"],
        "volume_ml": float(row["volume_ml"]),
        "p_value": cells["p_value"] and float(row["p_value"]),
        "intensity": cells["intensity"] or "",
        "region": (cells["regions"] or "").partition(";")[0],
        "candidate": is_candidate,
        "picture": None,
    }


def encode_mask(mask: Volume) -> EncodedMask:
    """Delta-encode the flat indices of the nonzero voxels. Most deltas are 1, which compresses well."""
    deltas = np.diff(np.flatnonzero(mask.data), prepend=0).astype("<u4")
    text = base64.b64encode(zlib.compress(deltas.tobytes(), 4)).decode()
    return {"shape": list(map(int, mask.grid.shape)), "affine": mask.affine.tolist(), "steps": text}


def decode_mask(mask: EncodedMask) -> tuple[Grid, np.ndarray]:
    """Return the grid, and the ascending C-order flat indices of the mask."""
    deltas = np.frombuffer(zlib.decompress(base64.b64decode(mask["steps"])), "<u4")
    return Grid(tuple(mask["shape"]), np.array(mask["affine"])), np.cumsum(deltas, dtype=np.intp)
