"""The spaces and atlases that a run asks for, and each scan's masks and transforms in those spaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nsaad_bids.analysis.atlas_files import get_file_label, read_atlas, select_atlas_space
from nsaad_bids.analysis.lesion_load import RegionAtlas
from nsaad_bids.analysis.output_spaces import OutputSpace, load_standard_space
from nsaad_bids.cohort.final_masks import FinalMask, read_named_image
from nsaad_bids.derivatives.derived_masks import FINAL_MASK_ENDING, is_derived_mask_current
from nsaad_bids.derivatives.paths import MASK_ENDING, lock_subject
from nsaad_bids.derivatives.serializers import TEMPLATE_RESOLUTION, serialize_transforms
from nsaad_bids.errors import DatasetError, OptionError, ScanRefused
from nsaad_bids.files import compute_file_sha256, hash_json, write_file
from nsaad_bids.imaging.nifti import serialize_nifti
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.preprocessing.spaces import register_template, warp_mask_to_template
from nsaad_bids.version import PIPELINE_VERSION


@dataclass(frozen=True, kw_only=True)
class SpaceOptions:
    output_template: Path | None = None
    output_spaces: Sequence[str] = ()
    atlases: Sequence[Path] = ()
    atlas_space: str | None = None


def read_output_template(path: Path, reserved_names: Sequence[str]) -> OutputSpace:
    """Return the space of --output-template. Its name gets a suffix if other outputs already have it."""
    name, image = get_file_label(path, "tpl"), read_named_image(path)
    return OutputSpace(
        name + "Custom" * (name in reserved_names),
        image.volume.grid,
        # Outputs hold no path from outside their directory, so the file is identified by its checksum.
        f"urn:sha256:{compute_file_sha256(path)}",
        partial(_register_template, image.volume, path),
        image,
    )


def _register_template(template: Volume, path: Path) -> Transform:
    try:
        return register_template(template)
    except ScanRefused as error:
        raise DatasetError(f"{path} cannot serve as a template: {error}") from error


def read_atlases(
    options: SpaceOptions, templates: Mapping[str, OutputSpace], output_template: OutputSpace | None
) -> dict[str, RegionAtlas]:
    """Return the atlases by label. ``templates`` holds the spaces of the scans' models, by name."""
    spaces = dict(templates)
    if output_template and options.output_template:
        spaces[get_file_label(options.output_template, "tpl")] = output_template
    default = output_template or next(iter(templates.values()))
    atlases: dict[str, RegionAtlas] = {}
    for path in dict.fromkeys(options.atlases):
        if (label := get_file_label(path, "atlas")) in atlases:
            raise OptionError(
                f"two files of --atlas have the name {label}: give {path} an atlas- entity of its own"
            )
        atlases[label] = read_atlas(path, select_atlas_space(path, options.atlas_space, default, spaces))
    return atlases


def write_space_outputs(
    final: FinalMask, space: OutputSpace, *, is_reviewed: bool, has_transforms: bool
) -> tuple[list[Path], np.ndarray]:
    """Write the final mask in ``space``, and optionally both transforms, unless they are current.

    Returns the paths, the mask's first, and the mask's flat indices into ``space.grid``.
    """
    paths = final.entry.paths
    mask_path = paths.get_template_path(space.name, FINAL_MASK_ENDING if is_reviewed else MASK_ENDING)
    transform_paths = [
        paths.get_transform_path("T1w", space.name),
        paths.get_transform_path(space.name, "T1w"),
    ]
    written_paths = [mask_path, *(transform_paths if has_transforms else ())]
    source_hash = hash_json([final.source_hash, has_transforms, PIPELINE_VERSION])
    if is_derived_mask_current(mask_path, source_hash, space.uri) and all(map(Path.exists, written_paths)):
        return written_paths, space.read_voxels(mask_path)
    space_to_scan = space.compose_with(final.template_to_scan)
    mask = warp_mask_to_template(final.native, space.grid, space_to_scan)
    if has_transforms:
        contents = serialize_transforms(paths, space.name, space_to_scan, final.image)
        with lock_subject(paths):
            for path, content in contents.items():
                write_file(path, content)
    # Last, since its sidecar marks all three files as current.
    fields = {"SpatialReference": space.uri, "Resolution": TEMPLATE_RESOLUTION}
    final.write_mask(mask_path, serialize_nifti(space.to_image(mask)), source_hash, fields)
    return written_paths, np.flatnonzero(mask.data)


def write_standard_spaces(final: FinalMask, names: Sequence[str], *, is_reviewed: bool) -> None:
    """Write one scan's outputs in the spaces of --output-spaces, as the summary would."""
    for name in names:
        write_space_outputs(final, load_standard_space(name), is_reviewed=is_reviewed, has_transforms=True)
