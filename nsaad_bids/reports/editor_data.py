"""The data that the served editor loads and saves: one scan's volumes at their own resolution.

Volumes are in the voxel order nearest to RAS, flattened in C order. A mask is run-length encoded, as
alternating start (inclusive) and end (exclusive) flat indices.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import nibabel as nb
import numpy as np

from nsaad_bids.errors import DatasetError
from nsaad_bids.imaging.volume import Grid, Volume, apply_affine
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.reports.figures import serialize_grid
from nsaad_bids.reports.scan_images import StoredImages, compute_window
from nsaad_bids.reports.slices import scale_to_uint8

HEAT_MAP_NAME = "heat"
# The uint8 value of the default window's white. Higher values are visible in a wider window.
WHITE_LEVEL = 180
# The default view shows this much around the brain, which includes the skull.
VIEW_MARGIN_MM = 10


def encode_runs(indices: np.ndarray) -> list[int]:
    """Encode ascending flat indices."""
    starts = indices[np.diff(indices, prepend=-2) != 1]
    ends = indices[np.diff(indices, append=-1) != 1] + 1
    return np.column_stack([starts, ends]).ravel().tolist()


def decode_runs(runs: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    """Return the boolean volume. Raises `DatasetError` unless `runs` is strictly ascending and in range."""
    voxel_count = math.prod(shape)
    is_in_range = all(type(index) is int and 0 <= index <= voxel_count for index in runs)
    if not is_in_range or len(runs) % 2 or (np.diff(runs) <= 0).any():
        raise DatasetError(f"runs must be an even number of ascending integers from 0 to {voxel_count}")
    lengths = np.diff([0, *runs, voxel_count])
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape)


def build_scene(images: StoredImages) -> dict[str, Any]:
    """Return the geometry, the mask and the list of contrasts."""
    mask = images.mask_image.volume
    grid, indices = mask.grid, np.flatnonzero(mask.data > 0)
    voxel_to_template = np.linalg.inv(images.template_to_scan.affine) @ grid.affine
    mirror = np.linalg.inv(voxel_to_template) @ np.diag([-1, 1, 1, 1]) @ voxel_to_template
    box = grid.get_enclosing_box(_sample_brain_points(images), VIEW_MARGIN_MM)
    return {
        "grid": serialize_grid(grid),
        "box": [[side.start, side.stop] for side in box],
        "mirror": mirror.tolist(),
        "start": _find_start_voxel(indices, grid) or [(side.start + side.stop) // 2 for side in box],
        "contrasts": [{"name": name, "window": [0, WHITE_LEVEL]} for name in images.get_contrast_paths()],
        "mask_runs": encode_runs(indices),
    }


def build_overlays(images: StoredImages, candidate_labels: Collection[int]) -> dict[str, Any]:
    """Return the findings' and candidates' voxels, which the editor loads after its first display."""
    labels = images.read_labels().data.ravel()
    indices = np.flatnonzero(labels)
    values = labels[indices]
    regions = [
        {
            "label": label,
            "candidate": label in candidate_labels,
            "runs": encode_runs(indices[values == label]),
        }
        for label in np.unique(values).tolist()
    ]
    description = None
    if heat_map := images.read_heat_map():
        max_value = _get_heat_map_max(heat_map.display_range, heat_map.volume)
        display_range = [255 * value / max_value for value in heat_map.display_range]
        description = {"name": heat_map.name, "labels": heat_map.range_labels, "range": display_range}
    return {"regions": regions, "heat_map": description}


def encode_volume(images: StoredImages, name: str) -> bytes | None:
    """Return the uint8 voxels of a contrast or of the heat map, or None if the scan has no such volume."""
    if name == HEAT_MAP_NAME and (heat_map := images.read_heat_map()):
        values = heat_map.volume.data
        levels = scale_to_uint8(values, 0, _get_heat_map_max(heat_map.display_range, heat_map.volume))
        # The resize tool stops at zero, so a small positive value must not round down to it.
        return np.maximum(levels, values > 0).tobytes()
    if name not in images.get_contrast_paths():
        return None
    volume = images.read_contrast(name)
    voxels = np.rint(volume.grid.to_voxels(_sample_brain_points(images))).astype(int)
    voxels = np.clip(voxels, 0, np.array(volume.grid.shape) - 1)
    black, white = compute_window(volume.data[tuple(voxels.T)])
    return scale_to_uint8(volume.data, black, black + (white - black) * 255 / WHITE_LEVEL).tobytes()


def build_mask_image(images: StoredImages, runs: Sequence[int]) -> nb.Nifti1Image:
    """Return an edited mask with the input's shape, voxel order and affine."""
    volume = images.mask_image.volume
    return images.mask_image.to_source_grid(volume.with_data(decode_runs(runs, volume.grid.shape)))


def has_mask(images: StoredImages, runs: list[int]) -> bool:
    return encode_runs(np.flatnonzero(images.mask_image.volume.data > 0)) == runs


def _get_heat_map_max(display_range: tuple[float, float], volume: Volume) -> float:
    """Return the value that is encoded as 255. It is capped, so that outliers cost no precision."""
    return float(np.clip(np.nanmax(volume.data), display_range[1], 2 * display_range[1]))


def _sample_brain_points(images: StoredImages) -> np.ndarray:
    """Return world points, with shape (n, 3), throughout the affinely registered atlas's brain."""
    atlas = load_builtin_atlas()
    voxels = 2 * np.argwhere(atlas.brain[::2, ::2, ::2])
    return apply_affine(images.template_to_scan.affine @ atlas.affine, voxels)


def _find_start_voxel(indices: np.ndarray, grid: Grid) -> list[int] | None:
    """Return the mask voxel that is nearest to the centroid of the mask's largest axial slice."""
    if not indices.size:
        return None
    voxels = np.transpose(np.unravel_index(indices, grid.shape))
    voxels = voxels[voxels[:, 2] == np.bincount(voxels[:, 2]).argmax()]
    return voxels[np.linalg.norm(voxels - voxels.mean(axis=0), axis=1).argmin()].tolist()
