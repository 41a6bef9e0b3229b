"""The output directory as a BIDS derivative dataset: its description and its .bidsignore."""

import os
from collections.abc import Sequence
from pathlib import Path

from nsaad_bids.bids.dataset import BIDS_VERSION, DESCRIPTION
from nsaad_bids.derivatives.paths import SUPERSEDED_DIRECTORY, get_lock_path
from nsaad_bids.errors import OptionError
from nsaad_bids.files import acquire_lock, serialize_json, update_file, write_file
from nsaad_bids.tabular import MAX_JSON_BYTES, read_json, read_text
from nsaad_bids.version import __version__

GENERATOR = "nsaad-bids"
PLACEHOLDER_LINK = "sourcedata/raw"
NON_BIDS_PATTERNS = (
    *("*.html", "/logs", "/model", f"/{SUPERSEDED_DIRECTORY}", "figures", "/summary*", "/space-*", "/desc-*"),
    *("*_score.nii.gz", "*_score.json", "*_xfm.h5"),
    # The sidecar copies of `get_sidecar_paths`, which start with any entity but sub.
    *("[a-r]*_mask.json", "s[ep]*_mask.json"),
)


def validate_output_directory(output_directory: Path) -> None:
    description = output_directory / DESCRIPTION
    if os.path.lexists(description) and GENERATOR not in str(read_json(description).get("GeneratedBy")):
        raise OptionError(f"{output_directory} holds another dataset. Choose a separate output directory.")


def write_description(output_directory: Path, input_root: Path) -> None:
    """Write dataset_description.json and .bidsignore, and keep what the user has added to them."""
    with acquire_lock(get_lock_path(output_directory, "dataset")):
        path = output_directory / DESCRIPTION
        description = {
            "Name": "Lesions found by nsaad-bids",
            "BIDSVersion": BIDS_VERSION,
            "DatasetType": "derivative",
            "DatasetLinks": {"raw": PLACEHOLDER_LINK},
            **(read_json(path) if path.exists() else {}),
            "GeneratedBy": [{"Name": GENERATOR, "Version": __version__}],
        }
        has_placeholder = description["DatasetLinks"] == {"raw": PLACEHOLDER_LINK}
        if has_placeholder and not os.path.lexists(output_directory / PLACEHOLDER_LINK):
            description["DatasetLinks"] = {"raw": _get_input_link(output_directory, input_root)}
        update_file(path, serialize_json(description))
    set_ignored(output_directory, NON_BIDS_PATTERNS, ignored=True)


def _get_input_link(output_directory: Path, input_root: Path) -> str:
    """Return a relative path within one dataset or study. Any other would reveal the user's disk layout."""
    is_in_study = output_directory.parent.name == "derivatives" and input_root.is_relative_to(
        output_directory.parent.parent
    )
    if is_in_study or output_directory.is_relative_to(input_root):
        return os.path.relpath(input_root, output_directory)
    return PLACEHOLDER_LINK


def set_ignored(output_directory: Path, patterns: Sequence[str], *, ignored: bool) -> None:
    """Add `patterns` to .bidsignore or remove them from it, and keep its other lines."""
    path = output_directory / ".bidsignore"

    def read_lines() -> list[str]:
        return read_text(path, MAX_JSON_BYTES).splitlines() if path.exists() else []

    lines = read_lines()
    if any((pattern in lines) != ignored for pattern in patterns):
        with acquire_lock(get_lock_path(output_directory, "dataset")):
            other_lines = [line for line in read_lines() if line not in patterns]
            write_file(path, "".join(f"{line}\n" for line in (*other_lines, *(patterns if ignored else ()))))
