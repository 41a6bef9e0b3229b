"""Match the lesion masks in a user's directory (--edited or --truth) to their scans."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nsaad_bids.bids.entities import (
    NIFTI_EXTENSIONS,
    Scan,
    normalize_entity,
    remove_nifti_extension,
    to_label,
)
from nsaad_bids.errors import DatasetError
from nsaad_bids.tabular import read_json

logger = logging.getLogger(__name__)

EXAMPLE_NAME = "sub-01_desc-lesion_mask.nii.gz"
METADATA_EXTENSIONS = (".json", ".tsv", ".txt", ".md")
MASK_SUFFIXES = ("mask", "roi")
SEGMENTATION_SUFFIXES = ("seg", "dseg", "segmentation")
# The image that a mask was drawn on. All of them share the scan's world coordinates.
MODALITIES = ("t1w", "t1", "t2w", "t2", "flair")
NATIVE_SPACES = ("orig", "native", "individual", "scanner", *MODALITIES)
LESION_PATTERN = re.compile("lesion|anomal|tumou?r|glioma|stroke|infarct|resect|cavity")
MANUAL_PATTERN = re.compile("edit|manual|correct")
# Such as nonlesion, perilesional and uncorrected.
NEGATION_PATTERN = re.compile(f"(non?|not|un|peri|contra|without)({LESION_PATTERN.pattern}|edit|correct)")
ANATOMY_PATTERN = re.compile("brain|head|skull|ventric|tissue|^(gm|wm|csf)$")


class _UnusableMask(Exception):
    """The message is the reason why a file is not used."""


def find_masks(directory: Path, scans: Sequence[Scan], subjects: Sequence[str] = ()) -> dict[str, Path]:
    """Return the lesion masks by scan name, and log every other file with the reason.

    Parameters
    ----------
    scans : sequence of Scan
        All scans of the subjects, selected or not, so that a selection cannot hide an ambiguity.
    subjects : sequence of str
        If given, the files of other subjects are left to other jobs.

    Raises
    ------
    DatasetError
        If a mask fits several scans, a scan has several masks, or no file is named as a lesion mask.
    """
    if not directory.is_dir():
        raise DatasetError(f"{directory} is not a directory")
    scans_by_subject: dict[str, dict[str, Scan]] = {}
    for scan in scans:
        scans_by_subject.setdefault(scan.entities["sub"], {})[scan.name] = scan
    paths_by_scan: dict[str, list[Path]] = {}
    has_lesion_mask = False
    for path in _list_files(directory):
        entities, descriptors = _parse_name(path.relative_to(directory))
        is_selected = not subjects or entities["sub"] in subjects
        try:
            _validate_lesion_mask(path, descriptors)
            has_lesion_mask = True
            if is_selected:
                name = _match_scan(path, entities, scans_by_subject.get(entities["sub"], {}))
                paths_by_scan.setdefault(name, []).append(path)
        except _UnusableMask as reason:
            if is_selected:
                logger.warning("Not using %s: %s.", path, reason)
    if not has_lesion_mask:
        raise DatasetError(f"{directory} holds no lesion mask with a name such as {EXAMPLE_NAME}")
    return {name: _choose_mask(name, paths) for name, paths in paths_by_scan.items()}


def _list_files(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.rglob("*")
        if not path.is_dir()
        and not path.name.endswith(METADATA_EXTENSIONS)
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def _parse_name(relative_path: Path) -> tuple[dict[str, str], list[str]]:
    """Return the entities that identify the scan, and the lower-case words that describe the content."""
    entities, descriptors, other_words = {}, [], []
    for part in relative_path.parent.parts:
        if match := re.fullmatch(r"(sub|ses)-([a-zA-Z0-9+]+)", part):
            entities[match[1]] = match[2]
    for word in remove_nifti_extension(relative_path.name).split("_"):
        key, _, value = word.partition("-")
        if value and key in ("desc", "label"):
            descriptors.append(value.casefold())
        elif value and re.fullmatch("[a-z]+", key) and (key == "sub" or "sub" in entities):
            entities[key] = value
        elif word.casefold() not in MODALITIES:
            other_words.append(word)
    if "sub" not in entities:
        # The mask of a plain NIfTI input starts with that file's name, as in patient_1_lesion_mask.
        count = max(len(other_words) - 1, 1)
        while count > 1 and _describes_lesion(other_words[count - 1].casefold()):
            count -= 1
        entities["sub"], other_words = to_label("".join(other_words[:count])), other_words[count:]
    return entities, descriptors + [word.casefold() for word in other_words]


def _describes_lesion(word: str) -> bool:
    return bool(LESION_PATTERN.search(word) or MANUAL_PATTERN.search(word))


def _get_last_word(path: Path) -> str:
    return remove_nifti_extension(path.name).rpartition("_")[2].casefold()


def _validate_lesion_mask(path: Path, descriptors: Sequence[str]) -> None:
    if not path.name.endswith(NIFTI_EXTENSIONS):
        raise _UnusableMask("it is not a NIfTI file")
    suffixes, last_word = MASK_SUFFIXES + SEGMENTATION_SUFFIXES, _get_last_word(path)
    if last_word not in suffixes and not LESION_PATTERN.search(last_word):
        raise _UnusableMask("its name does not end in _mask, _roi, _seg or _lesion")
    words = [word for word in descriptors if word not in suffixes]
    is_other_structure = any(
        NEGATION_PATTERN.search(word) or (ANATOMY_PATTERN.search(word) and not LESION_PATTERN.search(word))
        for word in words
    )
    # label-L is the BIDS abbreviation of lesion.
    if is_other_structure or not (words in ([], ["l"]) or any(map(_describes_lesion, words))):
        raise _UnusableMask(f"`{' '.join(words)}` does not describe a lesion, as in {EXAMPLE_NAME}")
    sidecar = path.with_name(f"{remove_nifti_extension(path.name)}.json")
    mask_type = str(read_json(sidecar).get("Type", "ROI")) if sidecar.exists() else "ROI"
    if mask_type.casefold() not in ("lesion", "roi"):
        raise _UnusableMask(f"its sidecar has the Type {mask_type}, not Lesion")


def _match_scan(path: Path, entities: Mapping[str, str], scans: Mapping[str, Scan]) -> str:
    """Return the name of the one scan that has all the mask's entities."""

    def normalize(items: Mapping[str, str]) -> set[tuple[str, str]]:
        return {(key, normalize_entity(key, value)) for key, value in items.items()}

    is_native = entities.get("space", "").casefold() in NATIVE_SPACES
    if is_native and not any("space" in scan.entities for scan in scans.values()):
        entities = {key: value for key, value in entities.items() if key != "space"}
    mask_entities = normalize(entities)
    names = [name for name, scan in scans.items() if mask_entities == normalize(scan.entities)]
    names = names or [name for name, scan in scans.items() if mask_entities <= normalize(scan.entities)]
    if len(names) > 1:
        raise DatasetError(
            f"{path} is ambiguous: it could belong to {' or '.join(names)}. Start its name with one of these."
        )
    if not names:
        alternatives = f"its subject has {', '.join(scans)}" if scans else "its subject has no scan"
        raise _UnusableMask(f"no scan has its entities; {alternatives}")
    return names[0]


def _choose_mask(scan_name: str, paths: Sequence[Path]) -> Path:
    """Prefer a binary mask to a segmentation, since tools often write both."""
    preferred = [path for path in paths if _get_last_word(path) not in SEGMENTATION_SUFFIXES] or paths
    if len(preferred) > 1:
        raise DatasetError(f"{preferred[0]} and {preferred[1]} are both masks of {scan_name}. Keep one.")
    for path in paths:
        if path != preferred[0]:
            logger.warning("Not using %s: %s is the mask of %s.", path, preferred[0].name, scan_name)
    return preferred[0]
