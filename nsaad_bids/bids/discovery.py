"""Select the T1-weighted scans of a dataset, and pair each with its FLAIR and T2w."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

lazy from bids import BIDSLayout, BIDSLayoutIndexer, BIDSValidator
lazy from bids.exceptions import BIDSConflictingValuesError
lazy from pathspec import GitIgnoreSpec

from nsaad_bids.bids.dataset import InputDataset
from nsaad_bids.bids.entities import (
    CONTRAST_SUFFIXES,
    NIFTI_EXTENSIONS,
    T1W_SUFFIXES,
    Scan,
    build_scan,
    get_suffix,
    normalize_entity,
    parse_source_entities,
)
from nsaad_bids.bids.filters import PYBIDS_CONFIGS, EntityFilter, matches_filter
from nsaad_bids.errors import DatasetError, NoScansError
from nsaad_bids.tabular import MAX_JSON_BYTES, read_text

logger = logging.getLogger(__name__)

CONTRAST_AGENT_KEY = "ContrastBolusIngredient"
NO_CONTRAST_AGENT = ("", "none", "n/a")
DERIVATIVE_ENTITY_PATTERN = re.compile(r"_(space|res|desc)-[a-zA-Z0-9+]+")
MASK_NAME_PATTERN = re.compile(r"[_-](mask|roi|d?seg)\.nii(\.gz)?$", re.IGNORECASE)
MAX_LISTED_NAMES = 10


def find_scans(
    dataset: InputDataset,
    subjects: Sequence[str] = (),
    sessions: Sequence[str] = (),
    *,
    filters: Mapping[str, EntityFilter] | None = None,
    contrasts: Collection[str] = (),
    validate: bool = True,
) -> list[Scan]:
    """Return the selected scans in order, and log each image that is skipped.

    Parameters
    ----------
    subjects, sessions : sequence of str
        Labels without their prefix. Empty selects all.
    filters : mapping
        The result of `read_filters`.
    contrasts : collection of str
        The suffixes among ``FLAIR`` and ``T2w`` to pair with each scan.
    validate : bool
        Whether an invalid BIDS name of a selected scan raises `DatasetError`.

    Raises
    ------
    NoScansError
        If no scan is selected.
    """
    agents = _index_images(dataset, subjects, (*T1W_SUFFIXES, *contrasts))
    scans, skip_reasons = _select_scans(dataset, agents, sessions, filters or {})
    for source, reason in skip_reasons.items():
        logger.info("Skipping %s: %s.", source, reason)
    available_names = [Path(source).name for source in agents if get_suffix(source) not in CONTRAST_SUFFIXES]
    if not available_names and not subjects:
        raise NoScansError(f"{dataset.root} holds no scan named sub-*/[ses-*/]anat/*_T1w.nii[.gz]")
    if validate and not dataset.nifti_files:
        _validate_names([scan.source for scan in scans])
    # A subject whose scan is misnamed, or whose directory is unreadable, must not go unnoticed.
    for key, labels in (("sub", subjects or dataset.list_subject_labels()), ("ses", sessions)):
        if absent := sorted(set(labels) - {scan.entities.get(key) for scan in scans}):
            names = [f"{key}-{label}" for label in absent]
            logger.warning("No T1w scan is selected for %s.", format_truncated_list(names))
    if not scans:
        raise NoScansError(
            f"no T1w scan in {dataset.root} matches the selection{' and the filter' if filters else ''}. "
            f"It has: {format_truncated_list(available_names or sorted(dataset.list_subject_labels()))}."
        )
    return scans


def list_scans(
    dataset: InputDataset, subjects: Sequence[str] = (), filters: Mapping[str, EntityFilter] | None = None
) -> list[Scan]:
    """Return the scans that `find_scans` would, without contrasts, validation or messages."""
    return _select_scans(dataset, _index_images(dataset, subjects, T1W_SUFFIXES), (), filters or {})[0]


def format_truncated_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _index_images(dataset: InputDataset, subjects: Sequence[str], suffixes: Sequence[str]) -> dict[str, str]:
    """Return the contrast agent that each image's metadata names, by source path, in order."""
    if dataset.nifti_files:
        return {
            name: ""
            for name in dataset.nifti_files
            if (get_suffix(name) or "T1w") in suffixes
            and (not subjects or parse_source_entities(name)["sub"] in subjects)
        }
    root = dataset.root
    sidecars = _find_contrast_agent_sidecars(root, subjects, suffixes)
    # Indexing time grows with the file count, so pybids sees only these images and their directories.
    labels = "|".join(map(re.escape, subjects)) or "[^/]+"
    image = rf"[^/]+_({'|'.join(suffixes)})\.nii(\.gz)?"
    included = [rf"/sub-({labels})(/ses-[^/]+)?(/anat(/{image})?)?", *map(re.escape, sidecars)]
    ignored = re.compile(rf"^(?!({'|'.join(included)})$)")
    indexer = BIDSLayoutIndexer(validate=False, ignore=[ignored], index_metadata=bool(sidecars))
    try:
        layout = BIDSLayout(root, validate=False, config=PYBIDS_CONFIGS, indexer=indexer)
    except BIDSConflictingValuesError as error:
        raise DatasetError(" ".join(str(error).split())) from error
    paths = layout.get(suffix=list(suffixes), extension=list(NIFTI_EXTENSIONS), return_type="filename")
    sources = {Path(path).relative_to(root).as_posix(): path for path in sorted(paths)}
    if (root / ".bidsignore").exists():
        patterns = read_text(root / ".bidsignore", MAX_JSON_BYTES).splitlines()
        for source in list(GitIgnoreSpec.from_lines(patterns).match_files(sources)):
            del sources[source]
    return {
        source: str(layout.get_metadata(path).get(CONTRAST_AGENT_KEY) or "") if sidecars else ""
        for source, path in sources.items()
    }


def _find_contrast_agent_sidecars(root: Path, subjects: Sequence[str], suffixes: Sequence[str]) -> list[str]:
    """Return the sidecars that set the one key in use, since pybids indexes metadata slowly."""
    subject_directories = [root / f"sub-{label}" for label in subjects] or root.glob("sub-*/")
    paths = [*root.glob("*.json")]
    paths += [path for directory in subject_directories for path in directory.rglob("*.json")]
    sidecars = []
    for path in paths:
        if get_suffix(path.stem) not in suffixes:
            continue
        try:
            content = path.read_bytes()
            if CONTRAST_AGENT_KEY.encode() in content and CONTRAST_AGENT_KEY in json.loads(content.decode()):
                sidecars.append(f"/{path.relative_to(root).as_posix()}")
        except (OSError, ValueError) as error:
            logger.warning("Cannot check %s for %s: %s", path, CONTRAST_AGENT_KEY, error)
    return sidecars


def _select_scans(
    dataset: InputDataset,
    agents: Mapping[str, str],
    sessions: Sequence[str],
    filters: Mapping[str, EntityFilter],
) -> tuple[list[Scan], dict[str, str]]:
    """Return the selected scans, and the reason for each matching image that cannot be used."""
    images: dict[tuple[str, str | None, str], list[Scan]] = {}
    scans, skip_reasons = [], {}
    for source, agent in agents.items():
        # Parsed from the relative path: pybids would also take entities from directories above the dataset.
        entities, suffix = parse_source_entities(source), get_suffix(source) or "T1w"
        keyless = {"datatype": "anat", "suffix": suffix, "extension": source[source.rindex(".nii") :]}
        entity_filter = filters.get("t1w" if suffix in T1W_SUFFIXES else suffix.casefold(), {})
        if (sessions and entities.get("ses") not in sessions) or not matches_filter(
            entities | keyless, entity_filter
        ):
            continue
        if reason := _get_skip_reason(source, entities, agent):
            skip_reasons[source] = reason
            continue
        image = build_scan(dataset.root, source)
        images.setdefault((entities["sub"], entities.get("ses"), suffix), []).append(image)
        if suffix in T1W_SUFFIXES:
            scans.append(image)

    selected = []
    for scan in scans:
        session = (scan.entities["sub"], scan.entities.get("ses"))
        t1w_names = [image.name for image in images.get((*session, "T1w"), [])]
        if get_suffix(scan.source) == "UNIT1" and scan.name in t1w_names:
            skip_reasons[scan.source] = "a T1w image has the same entities"
            continue
        contrasts = {
            suffix: contrast
            for suffix in CONTRAST_SUFFIXES
            if (contrast := _choose_contrast(scan, images.get((*session, suffix), [])))
        }
        selected.append(replace(scan, contrasts=contrasts))
    return selected, skip_reasons


def _get_skip_reason(source: str, entities: Mapping[str, str], agent: str) -> str | None:
    if entities.get("ce", "").casefold() not in NO_CONTRAST_AGENT:
        return "it is contrast-enhanced"
    if agent.strip().casefold() not in NO_CONTRAST_AGENT:
        return f"it is contrast-enhanced ({CONTRAST_AGENT_KEY} is {agent})"
    if entities.get("part", "mag") != "mag":
        return "it is not a magnitude image"
    return "it is named as a mask" if MASK_NAME_PATTERN.search(source) else None


def _choose_contrast(scan: Scan, images: Sequence[Scan]) -> Scan | None:
    """Return the image in the scan's space that shares the most entities with it; the last one of a tie."""

    def get_entity_set(image: Scan) -> set[tuple[str, str]]:
        return {(key, normalize_entity(key, value)) for key, value in image.entities.items()}

    candidates = [image for image in images if image.entities.get("space") == scan.entities.get("space")]
    return max(
        reversed(candidates),
        key=lambda image: len(get_entity_set(image) & get_entity_set(scan)),
        default=None,
    )


def _validate_names(sources: Sequence[str]) -> None:
    validator = BIDSValidator()
    if invalid := [
        source for source in sources if not validator.is_bids(f"/{DERIVATIVE_ENTITY_PATTERN.sub('', source)}")
    ]:
        raise DatasetError(
            f"these names are not valid BIDS: {format_truncated_list(invalid)}. "
            "Rename them, list them in .bidsignore, or pass --skip-bids-validation."
        )
