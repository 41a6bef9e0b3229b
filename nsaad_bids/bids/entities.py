"""One T1-weighted input image, and the BIDS entities that name it."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# UNIT1 is the uniform T1-weighted image of an MP2RAGE acquisition.
T1W_SUFFIXES = ("T1w", "UNIT1")
CONTRAST_SUFFIXES = ("FLAIR", "T2w")
NIFTI_EXTENSIONS = (".nii", ".nii.gz")
# Entities whose values are integers, so that run-1 and run-01 are the same run.
INDEX_ENTITIES = ("run", "echo", "chunk")


@dataclass(frozen=True, eq=False)
class Scan:
    path: Path
    source: str
    """The path relative to the dataset root."""
    entities: dict[str, str]
    """As the file name spells them, such as ``{"sub": "01", "run": "02"}``, without ``desc``."""
    contrasts: Mapping[str, Scan] = field(default_factory=dict)
    """The FLAIR and T2w images that belong to this scan, by suffix."""

    @property
    def name(self) -> str:
        return format_entities(self.entities)

    @property
    def subject(self) -> str:
        """The subject's label, with its ``sub-`` prefix."""
        return f"sub-{self.entities['sub']}"

    @property
    def uri(self) -> str:
        return f"bids:raw:{self.source}"


def build_scan(root: Path, source: str) -> Scan:
    entities = parse_source_entities(source)
    entities.pop("desc", None)
    return Scan(root / source, source, entities)


def parse_source_entities(source: str) -> dict[str, str]:
    """Return the entities of an input image, from its path relative to the dataset root.

    The directories determine the subject and session, so that misnamed scans never share outputs. A file
    outside any subject directory is a subject of its own, unless its name has a ``sub`` entity.
    """
    *directories, file_name = source.split("/")
    if directories:
        directory_entities = parse_entities("_".join(directories))
        return directory_entities | parse_entities(file_name) | directory_entities
    stem = remove_nifti_extension(file_name)
    if get_suffix(file_name):
        stem = stem.rpartition("_")[0] or stem
    if re.fullmatch(r"sub-[a-zA-Z0-9]+(_[a-z]+-[a-zA-Z0-9]+)*", stem):
        return parse_entities(f"{stem}_")
    return {"sub": to_label(stem.removeprefix("sub-")) or "scan"}


def parse_entities(file_name: str) -> dict[str, str]:
    """Return the key-value pairs before the last underscore."""
    pairs = (part.partition("-") for part in file_name.split("_")[:-1])
    return {key: value for key, _, value in pairs}


def format_entities(entities: Mapping[str, str]) -> str:
    return "_".join(f"{key}-{value}" if value else key for key, value in entities.items())


def normalize_entity(key: str, value: str) -> str:
    """Runs 1 and 01 are the same run, whereas subjects 1 and 01 are different subjects."""
    return value.lstrip("0") if key in INDEX_ENTITIES else value


def get_suffix(file_name: str) -> str | None:
    """Return the supported image suffix that ends the name, in its BIDS spelling."""
    last_word = remove_nifti_extension(file_name).rpartition("_")[2].casefold()
    return next((name for name in T1W_SUFFIXES + CONTRAST_SUFFIXES if name.casefold() == last_word), None)


def remove_nifti_extension(file_name: str) -> str:
    return file_name.removesuffix(".gz").removesuffix(".nii")


def to_label(text: str) -> str:
    """Reduce text to the ASCII letters and digits that a BIDS label may contain."""
    return re.sub(r"[^a-zA-Z0-9]", "", unicodedata.normalize("NFKD", text))
