"""Separable 3D filters and morphology, written as contiguous sums so that they compile to SIMD code."""

import numpy as np

from nsaad_bids.imaging.threads import jit_kernel, run_in_chunks
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume

# The truncated tails hold 0.6% of the Gaussian's mass.
GAUSSIAN_RADIUS_SIGMAS = 2.75
FWHM_PER_SIGMA = 2.355


@jit_kernel
def _add_scaled(target: np.ndarray, source: np.ndarray, weight: np.float32) -> None:
    for n in range(len(target)):
        target[n] += weight * source[n]


@jit_kernel
def _convolve_planes(
    start: int,
    stop: int,
    data: np.ndarray,
    taps_x: np.ndarray,
    taps_y: np.ndarray,
    taps_z: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filter one plane at a time, padded and flattened, so that a shift along any axis is contiguous."""
    _, size_x, size_y, size_z = data.shape
    radius_x, radius_y, radius_z = len(taps_x) // 2, len(taps_y) // 2, len(taps_z) // 2
    width = size_z + 2 * radius_z
    length = size_y * width
    plane = np.empty(size_y * size_z, np.float32)
    padded = np.zeros((size_y + 2 * radius_y) * width, np.float32)
    filtered_y = np.zeros(length + 2 * radius_z, np.float32)
    filtered_z = np.empty(length, np.float32)
    for index in range(start, stop):
        channel, x = index // size_x, index % size_x
        plane[:] = 0
        for source_x in range(max(x - radius_x, 0), min(x + radius_x + 1, size_x)):
            _add_scaled(plane, data[channel, source_x].ravel(), taps_x[source_x - x + radius_x])
        for y in range(size_y):
            source, target = plane[y * size_z :], padded[(y + radius_y) * width + radius_z :]
            for z in range(size_z):
                target[z] = source[z]
        filtered_y[:] = 0
        for tap in range(len(taps_y)):
            _add_scaled(filtered_y[:length], padded[tap * width :], taps_y[tap])
        filtered_z[:] = 0
        for tap in range(len(taps_z)):
            _add_scaled(filtered_z, filtered_y[tap:], taps_z[tap])
        for y in range(size_y):
            source, target = filtered_z[y * width :], out[channel, x, y]
            for z in range(size_z):
                target[z] = source[z]


def convolve_separable(data: np.ndarray, taps: list[np.ndarray]) -> np.ndarray:
    """Correlate each of the last three axes with its own odd-length kernel, with zero padding."""
    channels = np.require(data, np.float32, ["C", "W", "E"]).reshape(-1, *data.shape[-3:])
    out = np.empty_like(channels)
    plane_count = channels.shape[0] * channels.shape[1]
    run_in_chunks(_convolve_planes, plane_count, channels, *(axis.astype(np.float32) for axis in taps), out)
    return out.reshape(data.shape)


def _build_gaussian_kernel(sigma: float) -> np.ndarray:
    radius_voxels = int(GAUSSIAN_RADIUS_SIGMAS * sigma + 0.5)
    taps = np.exp(-0.5 * (np.arange(-radius_voxels, radius_voxels + 1) / max(sigma, 1e-6)) ** 2)
    return taps / taps.sum()


def apply_gaussian_filter(data: np.ndarray, sigma_voxels: float | np.ndarray) -> np.ndarray:
    """Smooth the last three axes with zero padding, and return float32. `sigma_voxels` may be per axis."""
    return convolve_separable(
        data, [_build_gaussian_kernel(sigma) for sigma in np.broadcast_to(sigma_voxels, 3)]
    )


def apply_masked_gaussian(
    data: np.ndarray, weight: np.ndarray, sigma_voxels: float | np.ndarray
) -> np.ndarray:
    """Return the normalized convolution: a weighted local mean, which extends beyond the nonzero weights."""
    return apply_gaussian_filter(data * weight, sigma_voxels) / np.maximum(
        apply_gaussian_filter(weight, sigma_voxels), 1e-6
    )


def apply_box_filter(data: np.ndarray, radius_voxels: int | np.ndarray) -> np.ndarray:
    """Return the mean over a box with sides of 2 * `radius_voxels` + 1, with zero padding."""
    return convolve_separable(
        data, [np.full(2 * n + 1, 1 / (2 * n + 1)) for n in np.broadcast_to(radius_voxels, 3)]
    )


def dilate_mask(mask: np.ndarray, radius_voxels: int | np.ndarray) -> np.ndarray:
    """Dilate with a box that has sides of 2 * `radius_voxels` + 1."""
    return apply_box_filter(mask, radius_voxels) > 0


def erode_mask(mask: np.ndarray, radius_voxels: int | np.ndarray) -> np.ndarray:
    """Erode with a box that has sides of 2 * `radius_voxels` + 1. The grid's boundary does not erode."""
    return ~dilate_mask(~mask, radius_voxels)


def smooth_to_resolution(volume: Volume, resolution_mm: float) -> Volume:
    """Smooth to a FWHM of `resolution_mm`, taking the voxel size as the current FWHM."""
    spacing = volume.grid.spacing_mm
    sigma_mm = np.sqrt(np.maximum(resolution_mm**2 - spacing**2, 0)) / FWHM_PER_SIGMA
    return volume.with_data(apply_gaussian_filter(volume.data, sigma_mm / spacing))


def downsample_volume(volume: Volume, spacing_mm: float) -> Volume:
    """Resample to voxels of at least `spacing_mm`, with an anti-aliasing filter."""
    grid = volume.grid.with_spacing(np.maximum(volume.grid.spacing_mm, spacing_mm))
    return volume if grid.matches(volume.grid) else resample(smooth_to_resolution(volume, spacing_mm), grid)
