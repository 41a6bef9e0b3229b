"""The bias field: a cubic polynomial in log intensity, fitted to the ratio of the scan to the atlas.

A large lesion resembles a bias field. The fit therefore uses iteratively reweighted least squares with
Tukey's biweight, and penalizes the nonlinear terms that differ between left and right.
"""

import numpy as np
from numpy.polynomial.polynomial import polyvander, polyvander3d

from nsaad_bids.imaging.filters import apply_masked_gaussian
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import sample_voxels
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.intensity import compute_robust_std, get_tissue_masks

DEGREE = 3
# Tukey's limits in robust deviations: for one voxel, and for its neighborhood mean.
VOXEL_TUKEY_LIMIT, REGION_TUKEY_LIMIT = 4.0, 3.0
REGION_SIGMA_MM = 6.0
# Wider than a lesion across the midline, narrower than a coil's fall-off toward the brainstem.
REMAINDER_SIGMA_MM = 12.0
# For each iteration: the penalty on the nonlinear asymmetric terms, relative to the data term.
ASYMMETRY_PENALTIES = (100, 100, 100, 100, 100, 10, 1, 1)


def _compute_tukey_weight(residual: np.ndarray, limit: float) -> np.ndarray:
    return np.maximum(1 - (residual / limit) ** 2, 0) ** 2


def estimate_bias_field(warped: np.ndarray, atlas: Atlas) -> np.ndarray:
    """Return the multiplicative bias field of `warped`, on the atlas grid. Zero voxels are excluded."""
    # Every second voxel suffices. The lattice includes the midline, so it is symmetric.
    lattice = np.s_[len(warped) // 2 % 2 :: 2, ::2, ::2]
    tissues = get_tissue_masks(atlas)
    axes = [np.linspace(-1, 1, size) for size in warped.shape]
    tissue_mask = (tissues.wm | tissues.gm)[lattice]
    x, y, z = (
        axis[step][index] for axis, step, index in zip(axes, lattice, np.nonzero(tissue_mask), strict=True)
    )
    powers = np.indices([DEGREE + 1] * 3).reshape(3, -1)
    terms = np.flatnonzero(powers.sum(axis=0) <= DEGREE)
    degrees = powers.sum(axis=0)[terms]
    basis = polyvander3d(x, y, z, [DEGREE] * 3)[:, terms]
    asymmetric_basis = basis * ((powers[0, terms] % 2 == 1) & (degrees > 1))
    # The component along a linear left-right gradient is not penalized.
    asymmetric_basis -= np.outer(x, x @ asymmetric_basis / (x @ x))
    curvature = np.pad(asymmetric_basis.T @ asymmetric_basis / len(x), (0, 1))

    values, expected, is_wm = (data[lattice][tissue_mask] for data in (warped, atlas.head, tissues.wm))
    usable = values > 0
    ratio = np.log(np.where(usable, values, 1) / expected)
    # The last column absorbs any difference in tissue contrast.
    design = np.column_stack([basis, np.log(expected)])
    residual = ratio - np.where(is_wm, np.median(ratio[usable & is_wm]), np.median(ratio[usable & ~is_wm]))
    residual_map, weight_map = np.zeros((2, *tissue_mask.shape), np.float32)
    for penalty in ASYMMETRY_PENALTIES:
        spreads = [compute_robust_std(residual[usable & tissue]) + 1e-3 for tissue in (is_wm, ~is_wm)]
        spread = np.where(is_wm, spreads[0], spreads[1])
        residual_map[tissue_mask], weight_map[tissue_mask] = (
            np.clip(residual, -4 * spread, 4 * spread),
            usable / spread**2,
        )
        local_residual = apply_masked_gaussian(
            residual_map, weight_map, REGION_SIGMA_MM / 2 / atlas.grid.spacing_mm
        )[tissue_mask]
        weight = usable / spread**2 * _compute_tukey_weight(residual / spread, VOXEL_TUKEY_LIMIT)
        weight *= _compute_tukey_weight(
            local_residual, REGION_TUKEY_LIMIT * compute_robust_std(local_residual[usable]) + 0.01
        )
        weighted = design.T * (weight / max(weight.sum(), 1e-12))
        fit = np.linalg.lstsq(weighted @ design + penalty * curvature, weighted @ ratio, rcond=1e-10)[0]
        residual = ratio - design @ fit

    coefficients = np.zeros(powers.shape[1])
    coefficients[terms] = fit[:-1]
    axis_bases = (polyvander(axis, DEGREE) for axis in axes)
    field = np.einsum("abc,xa,yb,zc->xyz", coefficients.reshape([DEGREE + 1] * 3), *axis_bases, optimize=True)
    # A polynomial diverges outside the brain.
    field = field.clip(field[atlas.brain].min(), field[atlas.brain].max())
    residual_map[tissue_mask], weight_map[tissue_mask] = residual, weight / max(weight.max(), 1e-12)
    on_lattice = (np.indices(warped.shape, np.float32).T - (lattice[0].start, 0, 0)) / 2
    on_lattice = on_lattice.clip(0, np.array(tissue_mask.shape) - 1).T
    field += sample_voxels(
        _estimate_symmetric_residual(residual_map, weight_map, 2 * atlas.grid.spacing_mm), on_lattice
    )
    return np.exp(field).astype(np.float32, order="C")


def _estimate_symmetric_residual(
    residual: np.ndarray, weight: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return the smooth residual of the polynomial, to the extent that both hemispheres share it."""
    smooth = apply_masked_gaussian(residual, weight, REMAINDER_SIGMA_MM / spacing_mm)
    return np.median([smooth, flip_left_right(smooth), np.zeros_like(smooth)], axis=0)
