"""Intensity sanitization, and piecewise-linear normalization to standard CSF, GM and WM intensities."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.filters import erode_mask
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.threads import run_in_chunks
from nsaad_bids.imaging.volume import Box, Volume, get_bounding_box
from nsaad_bids.networks.encoding import CSF_INTENSITY, GM_INTENSITY, WM_INTENSITY
from nsaad_bids.preprocessing.atlas import Atlas

MAD_TO_STD = 1.4826
# Fat, blood and contrast agent stay under this multiple of the 99th percentile; a spike does not.
SPIKE_FACTOR = 4.0
# If the first nonblank plane has this area, the field of view ends there. A brain starts with a small cap.
MIN_TRUNCATION_AREA_MM2 = 2500.0
# Kept around the nonblank voxels, for a cavity that skull stripping has removed.
FIELD_OF_VIEW_MARGIN_MM = 30.0
# The longest side of a head image, in any plausible acquisition.
MIN_EXTENT_MM, MAX_EXTENT_MM = 40.0, 1500.0
# A value that occupies this fraction of the voxels is a fill value.
MIN_FILL_FRACTION = 0.2
# Neighbors differ by most of the int16 range only where unsigned values have overflowed it.
MIN_OVERFLOW_STEP, MAX_OVERFLOW_COUNT = 60_000, 100


@dataclass(frozen=True, eq=False)
class TissueMasks:
    """The voxels of the atlas grid that belong to each tissue with high confidence."""

    csf: np.ndarray
    gm: np.ndarray
    wm: np.ndarray


@lru_cache(maxsize=2)
def get_tissue_masks(atlas: Atlas) -> TissueMasks:
    interior = erode_mask(atlas.brain, 1) & (atlas.ventricles < 5)
    low, middle, high = np.percentile(atlas.head[interior], [15, 45, 70])
    gm = interior & (atlas.head > low) & (atlas.head < middle)
    return TissueMasks(atlas.ventricles > 80, gm, interior & (atlas.head > high))


def compute_robust_std(values: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation along the last axis from the median absolute deviation."""
    return MAD_TO_STD * np.median(np.abs(values - np.median(values, axis=-1, keepdims=True)), axis=-1)


def estimate_tissue_intensities(
    warped: np.ndarray, valid_mask: np.ndarray, atlas: Atlas
) -> tuple[float, float, float]:
    """Return the CSF, GM and WM intensities of a registered scan.

    Of two mirror voxels, the brighter is used for GM and WM, so that a unilateral lesion has no effect.
    """
    tissues = get_tissue_masks(atlas)
    brighter, darker = (
        np.maximum(warped, flip_left_right(warped)),
        np.minimum(warped, flip_left_right(warped)),
    )
    gm, wm = (float(np.median(brighter[tissue & valid_mask])) for tissue in (tissues.gm, tissues.wm))
    # A low quantile, because small ventricles leave few voxels of pure CSF.
    return float(np.percentile(darker[tissues.csf], 25)), gm, wm


def normalize_intensities(data: np.ndarray, tissue_intensities: tuple[float, float, float]) -> np.ndarray:
    """Map the CSF, GM and WM intensities to their standard values, piecewise linearly."""
    csf, gm, wm = tissue_intensities
    knots = [0, max(csf, 1e-3 * gm), gm, wm, 3 * wm]
    out = np.empty(data.shape, np.float32)

    def normalize_planes(start: int, stop: int) -> None:
        for plane in range(start, stop):
            out[plane] = np.interp(
                data[plane], knots, [0, CSF_INTENSITY, GM_INTENSITY, WM_INTENSITY, 3 * WM_INTENSITY]
            )

    run_in_chunks(normalize_planes, len(data))
    return out


def sanitize_intensities(scan: Volume) -> Volume:
    """Crop a scan to its field of view, and rescale it to finite values with the 99th percentile at 1.

    Exactly zero marks the voxels that defacing, skull stripping or reslicing has filled with a constant.
    """
    extent_mm = scan.grid.spacing_mm * scan.grid.shape
    if extent_mm.max() < MIN_EXTENT_MM or extent_mm.max() > MAX_EXTENT_MM:
        size = " x ".join(f"{length:.4g}" for length in extent_mm)
        raise ScanRefused(
            f"the image measures {size} mm, but the longest side of a head image is {MIN_EXTENT_MM:g} to "
            f"{MAX_EXTENT_MM:g} mm; check the header's units"
        )
    fill_value, background, high = _estimate_intensity_range(scan.data)
    _validate_integer_range(scan.data)
    has_data = (scan.data != fill_value) & np.isfinite(scan.data)
    box = _find_field_of_view(has_data, scan.grid.spacing_mm)
    data = (scan.data[box] - background) / (high - background)
    np.maximum(data, 1e-6, out=data)
    data[scan.data[box] == fill_value] = 0
    _interpolate_invalid_voxels(data, ~(data < SPIKE_FACTOR) | np.isneginf(scan.data[box]))
    return Volume(data, scan.grid.crop(box).affine)


def _validate_integer_range(data: np.ndarray) -> None:
    limits = np.iinfo(np.int16)
    if limits.min <= data.min() < limits.min / 2 and data.max() <= limits.max:
        step_count = np.count_nonzero(np.abs(np.diff(data)) > MIN_OVERFLOW_STEP)
        if step_count > MAX_OVERFLOW_COUNT:
            raise ScanRefused(
                f"the intensities have overflowed int16: {step_count} pairs of neighbors differ by over "
                f"{MIN_OVERFLOW_STEP}, more than {MAX_OVERFLOW_COUNT}. Convert the scan again, as uint16"
            )


def _estimate_intensity_range(data: np.ndarray) -> tuple[np.float32, np.float32, np.float32]:
    """Return the fill value, and the intensities of zero signal and of the 99th percentile."""
    values = data.ravel()[:: data.size // 200_000 * 2 + 1]
    values = values[np.isfinite(values)]
    unique_values, counts = np.unique(values, return_counts=True)
    if len(unique_values) < 2:
        raise ScanRefused("the image is constant: it has fewer than 2 distinct finite values")
    fill_value = (
        unique_values[counts.argmax()] if counts.max() > MIN_FILL_FRACTION * len(values) else unique_values[0]
    )
    low, high = np.percentile(values[values != fill_value], [0.5, 99]).astype(np.float32)
    # Magnitude images start at zero, unless their values were shifted or standardized.
    background = (
        min(low, fill_value)
        if counts.max() > MIN_FILL_FRACTION * len(values)
        else np.float32(0 if 0 < low < high / 4 else low)
    )
    if high <= background:
        raise ScanRefused(
            f"the image is almost constant: its 99th percentile, {high:g}, does not exceed its background, "
            f"{background:g}"
        )
    return fill_value, background, high


def _find_field_of_view(has_data: np.ndarray, spacing_mm: np.ndarray) -> Box:
    tight_box = get_bounding_box(has_data)
    padded_box = get_bounding_box(has_data, np.ceil(FIELD_OF_VIEW_MARGIN_MM / spacing_mm).astype(int))
    box = []
    for axis in range(3):
        voxel_mm2 = spacing_mm.prod() / spacing_mm[axis]
        first, last = (
            np.count_nonzero(np.moveaxis(has_data, axis, 0)[plane]) * voxel_mm2 > MIN_TRUNCATION_AREA_MM2
            for plane in (tight_box[axis].start, tight_box[axis].stop - 1)
        )
        box.append(
            slice(
                (tight_box if first else padded_box)[axis].start,
                (tight_box if last else padded_box)[axis].stop,
            )
        )
    return tuple(box)


def _interpolate_invalid_voxels(data: np.ndarray, is_invalid: np.ndarray) -> None:
    """Set each invalid voxel to the mean of its valid 6-neighbors, or to 0 if under 4 are valid."""
    if not is_invalid.any():
        return
    data[is_invalid] = 0
    indices = np.array(np.nonzero(is_invalid), np.int32)
    last = np.array(data.shape, np.int32)[:, None] - 1
    total, valid_count = np.zeros((2, indices.shape[1]), np.float32)
    for step, sign in product(np.eye(3, dtype=np.int32), (-1, 1)):
        neighbor = tuple(np.clip(indices + sign * step[:, None], 0, last))
        total += data[neighbor]
        valid_count += ~is_invalid[neighbor]
    data[is_invalid] = np.where(valid_count > 3, total / np.maximum(valid_count, 1), 0)
