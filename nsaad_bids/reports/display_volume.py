"""A scan's intracranial volume, resampled so that its mirror image is a flip of the first axis.

Only the affine part of the registration is used, so the anatomy keeps its own shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from nsaad_bids.imaging.transforms import Transform, resample, sample_voxels
from nsaad_bids.imaging.volume import Grid, Volume, apply_affine, build_translation, get_bounding_box
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.reports.scan_images import ScanImages, compute_window
from nsaad_bids.reports.slices import (
    AXIAL,
    CORONAL,
    SliceImage,
    count_voxels_per_slice,
    encode_slice,
    extract_slice,
    scale_to_uint8,
    select_slices,
)
lazy from nsaad_bids.methods.results import Detection
lazy from nsaad_bids.model.model import Model

# Looks like 1 mm on a screen, at under 60% of the time and the bytes.
SPACING_MM = 1.2
# In atlas voxels, around the atlas's brain.
MARGIN_VOXELS = 3
# A single outline with fewer pixels is hard to find, so it gets a ring.
MIN_VISIBLE_PIXELS = 20
# Low, because the review page holds the thumbnails of every scan.
THUMBNAIL_QUALITY = 45
# As many as there are number keys.
MAX_FINDING_THUMBNAILS = 9


@dataclass(frozen=True, eq=False)
class DisplayVolume:
    images: ScanImages
    grid: Grid
    """In template space, in RAS order and centred on the midline."""
    contrasts: dict[str, np.ndarray]
    """uint8, and zero outside the intracranial mask."""
    structures: np.ndarray
    labels: np.ndarray
    heat: np.ndarray | None
    """uint8 over the heat map's display range, at every second voxel."""

    @cached_property
    def _voxel_counts(self) -> list[dict[int, np.ndarray]]:
        """For each axis and label, the number of voxels in each slice."""
        voxels = np.nonzero(self.labels)
        labels, ranks = np.unique(self.labels[voxels], return_inverse=True)
        counts = (
            np.bincount(ranks * size + indices, minlength=len(labels) * size).reshape(-1, size)
            for indices, size in zip(voxels, self.labels.shape, strict=True)
        )
        return [dict(zip(labels.tolist(), rows, strict=True)) for rows in counts]

    def count_voxels_per_slice(self, labels: Sequence[int], axis: int) -> np.ndarray:
        """Count the voxels of `labels`, or those of the brain if none of them is in the volume."""
        counts = [self._voxel_counts[axis][label] for label in labels if label in self._voxel_counts[axis]]
        return np.sum(counts, axis=0) if counts else count_voxels_per_slice(self.structures, axis)

    def find_largest_slice(self, labels: Sequence[int], axis: int = AXIAL) -> int:
        return int(self.count_voxels_per_slice(labels, axis).argmax())

    def select_axial_slices(self, labels: Sequence[int], slice_count: int) -> list[int]:
        return select_slices(self.count_voxels_per_slice(labels, AXIAL), slice_count)

    def draw_slice(
        self, axis: int, index: int, labels: Sequence[int], contrast: str = "T1w", quality: int = 80
    ) -> SliceImage:
        plane = extract_slice(self.labels, axis, index)
        masks = {str(label): plane == label for label in np.intersect1d(plane, np.array(labels, int))}
        image = encode_slice(extract_slice(self.contrasts[contrast], axis, index), axis, masks, quality)
        if len(labels) == 1 and masks and np.count_nonzero(mask := plane == labels[0]) < MIN_VISIBLE_PIXELS:
            y, x = np.argwhere(mask)[0]
            image["outlines"][str(labels[0])] += f"M{x} {y - 9}a10 10 0 1 0 1 0"
        return image

    def draw_overview(self, labels: Sequence[int]) -> list[SliceImage]:
        """Return thumbnails through all of `labels`: three axial and one coronal."""
        slices = [(AXIAL, index) for index in self.select_axial_slices(labels, 3)]
        slices.append((CORONAL, self.find_largest_slice(labels, CORONAL)))
        return [self.draw_slice(axis, index, labels, quality=THUMBNAIL_QUALITY) for axis, index in slices]

    def draw_thumbnail(self, label: int, is_candidate: bool) -> SliceImage | None:
        if label > MAX_FINDING_THUMBNAILS and not is_candidate:
            return None
        return self.draw_slice(AXIAL, self.find_largest_slice([label]), [label], quality=THUMBNAIL_QUALITY)


_display_volumes: WeakKeyDictionary[Detection, DisplayVolume] = WeakKeyDictionary()
# The figures and the digest are built in parallel threads.
_cache_lock = Lock()


def get_display_volume(detection: Detection, model: Model) -> DisplayVolume:
    """Return the detection's display volume, which is cached for as long as the detection exists."""
    with _cache_lock:
        if detection not in _display_volumes:
            _display_volumes[detection] = build_display_volume(ScanImages.from_detection(detection, model))
        return _display_volumes[detection]


def build_display_volume(images: ScanImages) -> DisplayVolume:
    affine_to_scan = Transform(images.template_to_scan.affine)
    grid = _build_grid(images.atlas)
    voxels = affine_to_scan.map_grid(grid, images.intracranial_mask.grid)
    is_inside = sample_voxels(images.intracranial_mask.data, voxels, nearest=True)
    contrasts = {
        name: sample_voxels(extract_intracranial(images, name).data, voxels).astype(np.uint8) * is_inside
        for name in images.contrasts
    }
    labels = sample_voxels(images.labels.data, voxels, nearest=True)
    _restore_small_labels(labels, grid, images.labels, affine_to_scan)
    heat = None
    if images.heat_map:
        is_heat_inside = is_inside[::2, ::2, ::2]
        heat_grid = Grid(is_heat_inside.shape, grid.affine @ np.diag([2, 2, 2, 1]))
        masked = images.heat_map.volume.with_data(images.heat_map.volume.data * images.intracranial_mask.data)
        values = resample(masked, heat_grid, affine_to_scan).data
        heat = scale_to_uint8(values, *images.heat_map.display_range) * is_heat_inside
    structures = sample_voxels(images.structures.data, voxels, nearest=True) * is_inside
    return DisplayVolume(images, grid, contrasts, structures, labels, heat)


def extract_intracranial(images: ScanImages, contrast: str) -> Volume:
    """Return the windowed uint8 contrast. It is masked first, so no interpolation can reach the face."""
    volume, mask = images.contrasts[contrast], images.intracranial_mask.data
    window = compute_window(volume.data[::3, ::3, ::3][mask[::3, ::3, ::3]])
    return volume.with_data(scale_to_uint8(volume.data, *window) * mask)


def _restore_small_labels(labels: np.ndarray, grid: Grid, native: Volume, affine_to_scan: Transform) -> None:
    """Give one voxel of `labels` to each native label that fell between the sampled points."""
    indices = np.flatnonzero(native.data)
    native_labels, first = np.unique(native.data.flat[indices], return_index=True)
    is_lost = ~np.isin(native_labels, labels[labels > 0])
    points_mm = native.grid.to_world(
        np.transpose(np.unravel_index(indices[first[is_lost]], native.grid.shape))
    )
    voxels = np.rint(grid.to_voxels(apply_affine(affine_to_scan.inverse.affine, points_mm)))
    labels[tuple(np.clip(voxels, 0, np.array(grid.shape) - 1).astype(int).T)] = native_labels[is_lost]


def _build_grid(atlas: Atlas) -> Grid:
    low, high = atlas.grid.crop(get_bounding_box(atlas.brain, MARGIN_VOXELS)).get_corners_mm()[[0, -1]]
    shape = np.ceil((high - low) / SPACING_MM).astype(int) + 1
    low[0] = -(shape[0] - 1) / 2 * SPACING_MM
    return Grid(tuple(shape.tolist()), build_translation(low) @ np.diag([SPACING_MM] * 3 + [1]))
