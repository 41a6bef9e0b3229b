"""The built-in affine registration: inverse-compositional Gauss-Newton with Cauchy weights.

Each iteration regresses the moving image on the fixed image, on a linear gain field, and on the fixed
image's derivatives with respect to the twelve parameters. The last twelve coefficients are the update.
"""

from dataclasses import dataclass

import numpy as np

from nsaad_bids.imaging.filters import downsample_volume, smooth_to_resolution
from nsaad_bids.imaging.transforms import Transform, resample, sample_volume
from nsaad_bids.imaging.volume import Volume, apply_affine, build_translation

RESOLUTIONS_MM = (8.0, 4.0)
MAX_ITERATIONS = 25
CONVERGENCE_MM = 0.05
# Coordinates are divided by about a brain's radius, so that each parameter is a displacement in millimeters.
BRAIN_RADIUS_MM = 70.0
# A residual of this many medians has weight 0.5, which makes the fit robust to lesions and defacing.
CAUCHY_SCALE = 3.0
MIN_POINT_COUNT = 100


@dataclass(frozen=True, eq=False)
class AffineProblem:
    """The precomputed fixed-image terms of a registration, reusable for several initial transforms."""

    points_mm: np.ndarray
    design: np.ndarray
    """The design matrix: one intercept, four gain and twelve affine columns."""

    @staticmethod
    def from_fixed(fixed: Volume, mask: Volume, resolution_mm: float, spacing_mm: float) -> AffineProblem:
        smoothed = smooth_to_resolution(downsample_volume(fixed, resolution_mm / 2), resolution_mm)
        grid = fixed.grid.with_spacing(spacing_mm)
        points = grid.to_world(np.argwhere(resample(mask, grid).data >= 0.5))
        gradients = sample_volume(smoothed.with_data(np.stack(np.gradient(smoothed.data))), points).T
        gradients = gradients @ np.linalg.inv(smoothed.affine[:3, :3])
        coordinates = np.column_stack(
            [(points - points.mean(axis=0)) / BRAIN_RADIUS_MM, np.ones(len(points))]
        )
        gain_terms = sample_volume(smoothed, points)[:, None] * coordinates
        motion_terms = (gradients[:, :, None] * coordinates[:, None, :]).reshape(-1, 12)
        return AffineProblem(points, np.column_stack([np.ones(len(points)), gain_terms, motion_terms]))

    def solve(self, moving: Volume, matrix: np.ndarray) -> np.ndarray:
        """Refine the 4 x 4 `matrix`. `moving` must be smoothed to the problem's resolution."""
        to_normalized = np.diag([*[1 / BRAIN_RADIUS_MM] * 3, 1]) @ build_translation(
            -self.points_mm.mean(axis=0)
        )
        weight = np.ones(len(self.points_mm))
        for _ in range(MAX_ITERATIONS):
            values = sample_volume(moving, apply_affine(matrix, self.points_mm), fill=np.nan)
            is_valid = np.isfinite(values)
            if np.count_nonzero(is_valid) < MIN_POINT_COUNT:
                break
            values = np.where(is_valid, values, 0)
            weighted = self.design.T * (weight * is_valid)
            coefficients = np.linalg.lstsq(weighted @ self.design, weighted @ values, rcond=1e-12)[0]
            gain = coefficients[4]
            if gain <= 0:
                break
            residual = np.abs(values - self.design @ coefficients)
            weight = 1 / (1 + (residual / (CAUCHY_SCALE * np.median(residual[is_valid]) + 1e-12)) ** 2)
            step_mm = coefficients[5:].reshape(3, 4) / gain
            # The linearization is valid for small steps only.
            step_mm /= max(1, np.abs(step_mm).max() / (0.1 * BRAIN_RADIUS_MM))
            matrix = matrix @ np.linalg.inv(np.eye(4) + np.vstack([step_mm, np.zeros(4)]) @ to_normalized)
            if np.abs(step_mm).max() < CONVERGENCE_MM:
                break
        return matrix


def register_affine(fixed: Volume, moving: Volume, mask: Volume, initial: Transform) -> Transform:
    """Refine `initial` coarse to fine, for two images of the same contrast. See `engines.Engine`."""
    matrix = initial.affine
    for resolution_mm in RESOLUTIONS_MM:
        problem = AffineProblem.from_fixed(fixed, mask, resolution_mm, max(0.75 * resolution_mm, 4.5))
        matrix = problem.solve(
            smooth_to_resolution(downsample_volume(moving, resolution_mm / 2), resolution_mm), matrix
        )
    return Transform(matrix)
