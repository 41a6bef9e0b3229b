"""The built-in deformable registration: demons-like damped Gauss-Newton on local cross-correlation.

The update is small where the images do not correlate, which limits the compression of a lesion.
"""

import numpy as np

from nsaad_bids.imaging.filters import apply_box_filter, apply_gaussian_filter, smooth_to_resolution
from nsaad_bids.imaging.threads import jit_kernel, run_in_chunks
from nsaad_bids.imaging.transforms import Transform, resample, sample_voxels, transform_vectors
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.registration.engines import DeformableConfig

WINDOW_RADIUS_VOXELS = 2
# Relative to the image's 90th percentile. A window with a lower standard deviation is downweighted.
NOISE_STD = 0.02
# Levenberg damping of the curvature, over-relaxation, and a limit that keeps each update invertible.
DAMPING = 0.06
STEP_GAIN = 1.25
MAX_STEP_VOXELS = 0.8


@jit_kernel
def _compute_forces(
    start: int,
    stop: int,
    fixed: np.ndarray,
    warped: np.ndarray,
    weight: np.ndarray,
    fixed_means: np.ndarray,
    warped_means: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set ``out[:3]`` to the gradient of the squared local correlation and ``out[3]`` to its curvature.

    The means are weighted window means: of (1, f, f * f) and of (m, m * m, f * m).
    """
    variance_floor, half = np.float32(NOISE_STD**2), np.float32(0.5)
    for x in range(max(start, 1), min(stop, fixed.shape[0] - 1)):
        for y in range(1, fixed.shape[1] - 1):
            for z in range(1, fixed.shape[2] - 1):
                if weight[x, y, z] == 0:
                    continue
                scale = np.float32(1) / fixed_means[0, x, y, z]
                mean_fixed, mean_warped = fixed_means[1, x, y, z] * scale, warped_means[0, x, y, z] * scale
                variance_fixed = fixed_means[2, x, y, z] * scale - mean_fixed * mean_fixed + variance_floor
                variance_warped = (
                    warped_means[1, x, y, z] * scale - mean_warped * mean_warped + variance_floor
                )
                covariance = warped_means[2, x, y, z] * scale - mean_fixed * mean_warped
                slope = max(covariance, np.float32(0)) / variance_warped
                residual = fixed[x, y, z] - mean_fixed - slope * (warped[x, y, z] - mean_warped)
                precision = weight[x, y, z] * slope / variance_fixed
                gradient_x = half * (warped[x + 1, y, z] - warped[x - 1, y, z])
                gradient_y = half * (warped[x, y + 1, z] - warped[x, y - 1, z])
                gradient_z = half * (warped[x, y, z + 1] - warped[x, y, z - 1])
                out[0, x, y, z] = precision * residual * gradient_x
                out[1, x, y, z] = precision * residual * gradient_y
                out[2, x, y, z] = precision * residual * gradient_z
                out[3, x, y, z] = (
                    precision
                    * slope
                    * (gradient_x * gradient_x + gradient_y * gradient_y + gradient_z * gradient_z)
                )


def _compute_update(forces: np.ndarray, sigma: float) -> np.ndarray:
    smoothed = apply_gaussian_filter(forces, sigma)
    step = smoothed[:3]
    step *= STEP_GAIN / (smoothed[3] + DAMPING)
    length = np.sqrt(np.einsum("i...,i...->...", step, step))
    step /= np.maximum(length / MAX_STEP_VOXELS, 1)
    return step


def _refine_field(
    fixed: np.ndarray,
    moving: np.ndarray,
    weight: np.ndarray,
    field: np.ndarray,
    iteration_count: int,
    config: DeformableConfig,
) -> np.ndarray:
    """Iterate at one level. All arrays share one grid, and `field` is in its voxel units."""
    identity = np.indices(fixed.shape, dtype=np.float32)
    max_indices = identity[:, -1:, -1:, -1:]
    fixed_means = apply_box_filter(
        np.stack([weight, weight * fixed, weight * fixed**2]), WINDOW_RADIUS_VOXELS
    )
    products = np.empty_like(identity)
    forces = np.zeros((4, *fixed.shape), np.float32)
    for _ in range(iteration_count):
        warped = sample_voxels(moving, identity + field)
        np.multiply(weight, warped, out=products[0])
        np.multiply(products[0], warped, out=products[1])
        np.multiply(products[0], fixed, out=products[2])
        warped_means = apply_box_filter(products, WINDOW_RADIUS_VOXELS)
        run_in_chunks(_compute_forces, len(fixed), fixed, warped, weight, fixed_means, warped_means, forces)
        step = _compute_update(forces, config.update_sigma_voxels)
        # Composed, not added, so that the warp stays invertible.
        step += sample_voxels(field, np.clip(identity + step, 0, max_indices))
        field = apply_gaussian_filter(step, config.field_sigma_voxels)
    return field


def register_deformable(
    fixed: Volume, moving: Volume, mask: Volume, initial: Transform, config: DeformableConfig
) -> Transform:
    """Estimate a displacement field coarse to fine, after the affine `initial`. See `engines.Engine`."""
    finest_spacing_mm = np.maximum(fixed.grid.spacing_mm, config.spacings_mm[-1] / 1.5)
    aligned = resample(
        smooth_to_resolution(moving, finest_spacing_mm.min()),
        fixed.grid.with_spacing(finest_spacing_mm),
        initial,
        fill=np.nan,
    )
    coverage = aligned.with_data(np.isfinite(aligned.data))
    aligned = aligned.with_data(np.nan_to_num(aligned.data))
    displacement = None
    for spacing, steps in zip(config.spacings_mm, config.steps, strict=True):
        grid = fixed.grid.with_spacing(spacing)
        weight = resample(mask, grid).data * (
            resample(smooth_to_resolution(coverage, spacing), grid).data > 0.9
        )
        if not weight.any():
            weight[...] = 1e-6
        pair = [resample(smooth_to_resolution(image, spacing), grid).data for image in (fixed, aligned)]
        pair = [image / max(float(np.percentile(image[weight > 0], 90)), 1e-30) for image in pair]
        field = np.zeros((3, *grid.shape), np.float32)
        if displacement is not None:
            field = transform_vectors(np.linalg.inv(grid.affine), resample(displacement, grid).data)
        field = _refine_field(pair[0], pair[1], weight, field, steps, config)
        displacement = Volume(transform_vectors(grid.affine, field), grid.affine)
    return Transform(initial.affine, displacement)
