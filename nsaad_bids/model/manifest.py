"""The schema of model.json, and the integrity check of a stored model.

Every stored key is written out here or in `config` and `description`; none is derived from an identifier.
No numerical library is imported, so that a run can be planned without loading the model.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from nsaad_bids.errors import ModelError, OptionError
from nsaad_bids.files import compute_file_sha256, hash_json, serialize_json
from nsaad_bids.model.config import ModelConfig, parse_config, serialize_config
from nsaad_bids.model.description import DetectorDescription
from nsaad_bids.model.migrations import migrate_format_1

FORMAT = 2
MANIFEST = "model.json"
REPORT = "report.html"
BUILTIN_MODEL = Path(__file__).parents[1] / "data" / "model"
DATA_FILE_PATTERN = re.compile(r"(atlas|method|network)-\w+-[0-9a-f]{16}\.(npy|npy\.gz|npz)")
# Enough for 200,000 controls.
MAX_MANIFEST_BYTES = 2**25


@dataclass(frozen=True)
class Control:
    """A scan that a model was trained on."""

    name: str
    """The scan's BIDS entities, such as ``sub-01_ses-2``."""
    subject_id: str
    """The scans of one subject count once in the calibration."""
    checksum: str
    """Of the voxels, so that the scan is recognized under any file name."""
    score: float | None = None
    """The cross-validated score. None for a method without p-values."""


@dataclass(frozen=True)
class ExcludedControl:
    """A control scan that was not used, and why."""

    name: str
    reason: str


class FileEntry(TypedDict):
    """An element of ``files``: one array, or all the named tensors of one network."""

    owner: Literal["atlas", "method", "network"]
    name: str
    file: str
    sha256: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Manifest:
    """The content of model.json, migrated to the current format."""

    directory: Path
    stored_format: int = FORMAT
    id: str
    version: str
    """Of the package that wrote the model."""
    pipeline_version: int
    """Of the pipeline that scored the controls."""
    fingerprint: str
    """A hash of the training inputs and options, by which a rerun skips training. May be empty."""
    config: ModelConfig
    atlas: dict[str, Any]
    """The metadata of `Atlas.to_arrays`."""
    detector: DetectorDescription | None
    controls: tuple[Control, ...]
    left_out: tuple[ExcludedControl, ...]
    files: tuple[FileEntry, ...]

    @property
    def builtin(self) -> bool:
        return self.directory == BUILTIN_MODEL

    @property
    def space(self) -> str:
        return self.atlas["space"]

    @property
    def control_checksums(self) -> set[str]:
        return {control.checksum for control in self.controls}

    @property
    def subject_count(self) -> int:
        return len({control.subject_id for control in self.controls})

    def verify(self) -> None:
        """Raise `ModelError` unless every data file matches its SHA-256 checksum."""
        for entry in self.files:
            try:
                actual_checksum = compute_file_sha256(self.directory / entry["file"])
            except OSError as error:
                cause = f"{entry['file']} cannot be read ({error.strerror})"
                raise _build_damage_error(self.directory, cause) from error
            if actual_checksum != entry["sha256"]:
                raise _build_damage_error(self.directory, f"{entry['file']} does not match its checksum")


def serialize_manifest(manifest: Manifest) -> str:
    """Return the text of model.json, in the current format."""
    document = {
        "format": FORMAT,
        "id": manifest.id,
        "version": manifest.version,
        "pipeline_version": manifest.pipeline_version,
        "fingerprint": manifest.fingerprint,
        "recipe": serialize_config(manifest.config),
        "atlas": manifest.atlas,
        "controls": [
            {
                "name": control.name,
                "person": control.subject_id,
                "checksum": control.checksum,
                "score": control.score,
            }
            for control in manifest.controls
        ],
        "left_out": [{"name": control.name, "reason": control.reason} for control in manifest.left_out],
        "files": manifest.files,
        "detector": manifest.detector,
    }
    return serialize_json(document | {"checksum": hash_json(document)})


def _parse_manifest(directory: Path, document: dict[str, Any]) -> Manifest:
    if not all(DATA_FILE_PATTERN.fullmatch(entry["file"]) for entry in document["files"]):
        raise _build_damage_error(directory, f"{MANIFEST} lists a file that is not a model's data file")
    return Manifest(
        directory=directory,
        stored_format=document["format"],
        id=document["id"],
        version=document["version"],
        pipeline_version=document["pipeline_version"],
        fingerprint=document["fingerprint"],
        config=parse_config(document["recipe"]),
        atlas=document["atlas"],
        detector=document["detector"],
        controls=tuple(
            Control(entry["name"], entry["person"], entry["checksum"], entry["score"])
            for entry in document["controls"]
        ),
        left_out=tuple(ExcludedControl(entry["name"], entry["reason"]) for entry in document["left_out"]),
        files=tuple(document["files"]),
    )


def read_manifest(directory: Path) -> Manifest:
    """Read model.json in any released format. Raises `ModelError` if it is missing, damaged or too new."""
    try:
        with (directory / MANIFEST).open("rb") as file:
            document = json.loads(file.read(MAX_MANIFEST_BYTES))
        if document["format"] > FORMAT:
            raise ModelError(
                f"the model in {directory} is newer than this release: its {MANIFEST} has format "
                f"{document['format']}, and this release reads formats up to {FORMAT}. Update nsaad-bids."
            )
        if document.pop("checksum", None) != hash_json(document):
            raise _build_damage_error(directory, f"{MANIFEST} does not match its checksum")
        return _parse_manifest(directory, migrate_format_1(document) if document["format"] == 1 else document)
    except OSError as error:
        raise ModelError(
            f"there is no model in {directory} ({MANIFEST}: {error.strerror}). "
            "The `group` level trains one; --model-dir names the directory that holds its model.json."
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _build_damage_error(directory, f"{MANIFEST} does not follow the model schema") from error


def validate_model_directory(directory: Path) -> None:
    """Raise `OptionError` if `directory` holds files but no model, since saving could overwrite them."""
    names = {path.name for path in directory.glob("[!.]*")} - {"lost+found"}
    data_file_names = set(filter(DATA_FILE_PATTERN.fullmatch, names))
    holds_model = MANIFEST in names and bool(data_file_names)
    if not holds_model and (other_names := sorted(names - data_file_names)):
        raise OptionError(
            f"{directory} is not a model directory and is not empty: it holds {other_names[0]}. "
            "Save the model to a new or empty directory."
        )


def _build_damage_error(directory: Path, cause: str) -> ModelError:
    return ModelError(f"the model in {directory} is damaged: {cause}. Copy it or train it again.")
