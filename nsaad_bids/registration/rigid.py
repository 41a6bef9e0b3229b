"""Rigid multi-modal registration of a FLAIR or T2w to the T1w of the same head, by mutual information."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from nibabel.quaternions import angle_axis2mat

from nsaad_bids.imaging.filters import dilate_mask, downsample_volume, erode_mask, smooth_to_resolution
from nsaad_bids.imaging.threads import jit_kernel
from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample, sample_volume
from nsaad_bids.imaging.volume import Volume, build_translation, get_bounding_box

MIN_GRADIENT_AGREEMENT = 0.22
"""Real pairs of one head reach 0.24 to 0.89 when registered, and pairs of different heads up to 0.20."""

# The initial poses: a cubic lattice of translations from the header's pose.
SEARCH_OFFSETS_MM = (-24.0, -12.0, 0.0, 12.0, 24.0)
# A second search adds rotations of 7 degrees about each axis, in both directions.
SEARCH_ROTATION_MM = 7.3
# Further searches run only while the estimates have a lower agreement than this.
SUFFICIENT_AGREEMENT = 0.3
# A rotation parameter is the displacement at about a brain's radius, so that all six have the same unit.
BRAIN_RADIUS_MM = 60.0
MAX_ITERATIONS = 40
# With a smaller overlap the joint histogram is too sparse, and its mutual information is inflated.
MIN_OVERLAP_FRACTION = 0.15
# Around the mask: room for the movement, and for the support of the smoothing filters.
MOVING_MARGIN_MM, FIXED_MARGIN_MM = 40.0, 12.0


class Level(NamedTuple):
    resolution_mm: float
    dilation_mm: float
    """Of the mask. It adds the brain's outline to the metric, which widens the capture range."""
    point_count: int
    bin_count: int
    pose_count: int


COARSE_LEVEL = Level(resolution_mm=12.0, dilation_mm=8.0, point_count=1200, bin_count=10, pose_count=8)
WIDE_LEVEL = Level(resolution_mm=8.0, dilation_mm=4.0, point_count=1200, bin_count=10, pose_count=24)
MEDIUM_LEVEL = Level(resolution_mm=6.0, dilation_mm=4.0, point_count=3000, bin_count=16, pose_count=4)
FINE_LEVEL = Level(resolution_mm=2.0, dilation_mm=0.0, point_count=40_000, bin_count=32, pose_count=1)


@jit_kernel
def _compute_mutual_information(
    points: np.ndarray, fixed_bins: np.ndarray, moving: np.ndarray, to_voxels: np.ndarray, bin_count: int
) -> tuple[float, float, np.ndarray]:
    """Return the mutual information, the overlap fraction, and the derivative with respect to `to_voxels`.

    `moving` holds fractional bin indices, which are distributed over two bins by a linear Parzen window.
    """
    joint = np.full((bin_count, bin_count), 1e-3)
    lower_bins = np.full(len(points), -1, np.int32)
    gradients = np.empty((len(points), 3))
    overlap_count = 0
    for n in range(len(points)):
        px, py, pz = points[n, 0], points[n, 1], points[n, 2]
        x = to_voxels[0, 0] * px + to_voxels[0, 1] * py + to_voxels[0, 2] * pz + to_voxels[0, 3]
        y = to_voxels[1, 0] * px + to_voxels[1, 1] * py + to_voxels[1, 2] * pz + to_voxels[1, 3]
        z = to_voxels[2, 0] * px + to_voxels[2, 1] * py + to_voxels[2, 2] * pz + to_voxels[2, 3]
        if not (
            0 <= x < moving.shape[0] - 1 and 0 <= y < moving.shape[1] - 1 and 0 <= z < moving.shape[2] - 1
        ):
            continue
        i, j, k = int(x), int(y), int(z)
        value = gradient_x = gradient_y = gradient_z = 0.0
        for di in range(2):
            for dj in range(2):
                for dk in range(2):
                    corner = moving[i + di, j + dj, k + dk]
                    wx, wy, wz = 1 - abs(x - i - di), 1 - abs(y - j - dj), 1 - abs(z - k - dk)
                    value += corner * wx * wy * wz
                    gradient_x += corner * (2 * di - 1) * wy * wz
                    gradient_y += corner * (2 * dj - 1) * wx * wz
                    gradient_z += corner * (2 * dk - 1) * wx * wy
        lower = min(int(value), bin_count - 2)
        joint[fixed_bins[n], lower] += lower + 1 - value
        joint[fixed_bins[n], lower + 1] += value - lower
        lower_bins[n] = lower
        gradients[n, 0], gradients[n, 1], gradients[n, 2] = gradient_x, gradient_y, gradient_z
        overlap_count += 1
    total = joint.sum()
    log_ratio = np.log(joint * total / np.outer(joint.sum(axis=1), joint.sum(axis=0)))
    derivative = np.zeros((3, 4))
    for n in range(len(points)):
        if lower_bins[n] >= 0:
            slope = log_ratio[fixed_bins[n], lower_bins[n] + 1] - log_ratio[fixed_bins[n], lower_bins[n]]
            for axis in range(3):
                force = slope * gradients[n, axis]
                for column in range(3):
                    derivative[axis, column] += force * points[n, column]
                derivative[axis, 3] += force
    return (joint * log_ratio).sum() / total, overlap_count / len(points), derivative / total


def _build_rigid_matrix(parameters: np.ndarray) -> np.ndarray:
    """Convert a translation and a scaled rotation vector, both in mm, to a 4 x 4 matrix."""
    matrix = build_translation(parameters[:3])
    if length_mm := np.linalg.norm(parameters[3:]):
        matrix[:3, :3] = angle_axis2mat(length_mm / BRAIN_RADIUS_MM, parameters[3:] / length_mm, True)
    return matrix


def _to_bin_coordinates(data: np.ndarray, reference: np.ndarray, max_value: float) -> np.ndarray:
    low, high = np.percentile(reference, [0.5, 99.5])
    return ((data - low) * (max_value / max(high - low, 1e-30))).clip(0, max_value).astype(np.float32)


@dataclass(frozen=True, eq=False)
class RigidProblem:
    """The sampled images of one level. A pose maps the centered `points_mm` to the moving image's space."""

    points_mm: np.ndarray
    fixed_bins: np.ndarray
    moving_bins: np.ndarray
    world_to_voxels: np.ndarray
    level: Level

    def evaluate_pose(self, pose: np.ndarray) -> tuple[float, float, np.ndarray]:
        """Return the mutual information, the overlap, and the gradient for an update on the fixed side."""
        to_voxels = self.world_to_voxels @ pose
        value, overlap, derivative = _compute_mutual_information(
            self.points_mm, self.fixed_bins, self.moving_bins, to_voxels, self.level.bin_count
        )
        derivative = to_voxels[:3, :3].T @ derivative
        torque = (derivative[:, :3] - derivative[:, :3].T)[(2, 0, 1), (1, 2, 0)]
        gradient = np.concatenate([derivative[:, 3], torque / BRAIN_RADIUS_MM])
        return value * (overlap >= MIN_OVERLAP_FRACTION), overlap, gradient

    def score_pose(self, pose: np.ndarray) -> float:
        """Return the mutual information weighted by the overlap, by which distant poses can be ranked."""
        value, overlap, _ = self.evaluate_pose(pose)
        return value * overlap**0.5

    def optimize_pose(self, pose: np.ndarray) -> np.ndarray:
        """Return the local maximum of the mutual information, found by BFGS."""
        value, _, gradient = self.evaluate_pose(pose)
        inverse_hessian = np.eye(6) * 0.3 * self.level.resolution_mm / (np.linalg.norm(gradient) + 1e-12)
        step_fraction = 1.0
        for _ in range(MAX_ITERATIONS):
            step = inverse_hessian @ gradient
            step *= step_fraction / max(1, np.linalg.norm(step) / self.level.resolution_mm)
            if np.linalg.norm(step) < 0.01 * self.level.resolution_mm:
                break
            new_pose = pose @ _build_rigid_matrix(step)
            new_value, _, new_gradient = self.evaluate_pose(new_pose)
            if new_value <= value:
                step_fraction *= 0.35
                continue
            if (curvature := step @ (gradient - new_gradient)) > 0:
                projection = np.eye(6) - np.outer(step, gradient - new_gradient) / curvature
                inverse_hessian = (
                    projection @ inverse_hessian @ projection.T + np.outer(step, step) / curvature
                )
            pose, value, gradient, step_fraction = new_pose, new_value, new_gradient, 1.0
        return pose


def _refine_poses(
    fixed: Volume, moving: Volume, brain: Volume, center_mm: np.ndarray, poses: list[np.ndarray], level: Level
) -> list[np.ndarray]:
    """Rank the poses at one level, and return the best ones, optimized."""
    radius_voxels = np.rint(level.dilation_mm / brain.grid.spacing_mm).astype(int)
    voxels = np.flatnonzero(dilate_mask(brain.data, radius_voxels))
    rng = np.random.default_rng(0)
    sample = np.column_stack(
        np.unravel_index(np.sort(rng.choice(voxels, level.point_count)), brain.grid.shape)
    )
    # Random positions between the voxel centers avoid the interpolation artifact at grid-aligned poses.
    points_mm = brain.grid.to_world(sample + rng.uniform(-0.5, 0.5, sample.shape))
    fixed_values = sample_volume(smooth_to_resolution(fixed, level.resolution_mm), points_mm)
    smoothed = smooth_to_resolution(moving, level.resolution_mm).data
    problem = RigidProblem(
        points_mm - center_mm,
        _to_bin_coordinates(fixed_values, fixed_values, level.bin_count - 0.01).astype(np.uint8),
        _to_bin_coordinates(smoothed, smoothed[::3, ::3, ::3], level.bin_count - 1),
        np.linalg.inv(moving.affine),
        level,
    )
    best_poses = sorted(poses, key=problem.score_pose, reverse=True)[: level.pose_count]
    return [problem.optimize_pose(pose) for pose in best_poses]


def _iter_coarse_poses(
    fixed: Volume, moving: Volume, brain: Volume, center_mm: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """Yield the candidates of successive searches, the cheapest first.

    At a coarse scale, T1w intensities predict a FLAIR's well but a T2w's poorly, and edge strength predicts
    both unless only one image is skull-stripped. So both are tried.
    """
    translations = [build_translation(center_mm + offset) for offset in product(SEARCH_OFFSETS_MM, repeat=3)]
    rotations = [
        _build_rigid_matrix(np.array([0, 0, 0, *signs]) * SEARCH_ROTATION_MM)
        for signs in product((-1, 1), repeat=3)
    ]
    edges = _compute_edge_strength(fixed), _compute_edge_strength(moving)
    for trial_rotations, coarse_level in (([np.eye(4)], COARSE_LEVEL), (rotations, WIDE_LEVEL)):
        lattice = [translation @ rotation for translation in translations for rotation in trial_rotations]
        for pair in (edges, (fixed, moving)):
            poses = _refine_poses(*pair, brain, center_mm, lattice, coarse_level)
            yield _refine_poses(*pair, brain, center_mm, poses, MEDIUM_LEVEL)


def _compute_edge_strength(volume: Volume) -> Volume:
    gradient = np.gradient(volume.data, *volume.grid.spacing_mm.tolist())
    return volume.with_data(np.sqrt(sum(np.square(component) for component in gradient)))


def _crop_and_downsample(volume: Volume, points_mm: np.ndarray, margin_mm: float) -> Volume:
    cropped = volume.crop(volume.grid.get_enclosing_box(points_mm, margin_mm))
    finite = cropped.with_data(np.nan_to_num(cropped.data, copy=True, nan=0, posinf=0, neginf=0))
    return downsample_volume(finite, FINE_LEVEL.resolution_mm) if min(cropped.grid.shape) > 1 else finite


def register_rigid(fixed: Volume, moving: Volume, mask: Volume) -> tuple[Transform, float]:
    """Register two images of one head with six degrees of freedom, starting from their affines.

    The mutual information (Mattes et al. 2003, with linear Parzen windows) is maximized coarse to fine, after
    an exhaustive search of translations. The capture range includes 15 degrees and 20 mm.

    Parameters
    ----------
    fixed : Volume
        The T1w.
    moving : Volume
        A FLAIR or T2w: whole head or skull-stripped, with any slice thickness and any coverage.
    mask : Volume
        The nonempty boolean intracranial mask of `fixed`, on any grid.

    Returns
    -------
    fixed_to_moving : Transform
        ``resample(moving, fixed.grid, fixed_to_moving)`` is the registered image.
    agreement : float
        See `compute_gradient_agreement`. Under `MIN_GRADIENT_AGREEMENT`, the registration has failed or the
        images are of different heads.
    """
    corners_mm = mask.grid.crop(get_bounding_box(mask.data)).get_corners_mm()
    fixed = _crop_and_downsample(fixed, corners_mm, FIXED_MARGIN_MM)
    moving = _crop_and_downsample(moving, corners_mm, MOVING_MARGIN_MM)
    if min(moving.grid.shape) < 2:
        return IDENTITY, 0.0
    brain = resample(mask, fixed.grid, nearest=True)
    center_mm = fixed.grid.to_world(np.argwhere(brain.data).mean(axis=0))
    # A pair that is already aligned keeps its alignment, unless an estimate has a better agreement.
    best = IDENTITY, compute_gradient_agreement(fixed, resample(moving, fixed.grid).data, brain.data)
    for poses in _iter_coarse_poses(fixed, moving, brain, center_mm):
        (pose,) = _refine_poses(fixed, moving, brain, center_mm, poses, FINE_LEVEL)
        transform = Transform(pose @ build_translation(-center_mm))
        agreement = compute_gradient_agreement(
            fixed, resample(moving, fixed.grid, transform).data, brain.data
        )
        best = max(best, (transform, agreement), key=lambda result: result[1])
        if agreement >= SUFFICIENT_AGREEMENT:
            break
    return best


def compute_gradient_agreement(fixed: Volume, registered: np.ndarray, brain: np.ndarray) -> float:
    """Measure how parallel two images' edges are inside the brain (normalized gradient fields).

    Returns 1 for identical edges and 0 for unrelated ones, whatever the contrasts. The brain's outline is
    excluded, since two different heads share it. `registered` is zero where it has no data.
    """
    interior = erode_mask(brain, 2) & ~dilate_mask(erode_mask(registered == 0, 1), 3)
    if np.count_nonzero(interior) <= MIN_OVERLAP_FRACTION * np.count_nonzero(brain) / 2:
        return 0.0
    indices = np.flatnonzero(np.pad(interior[1:-1, 1:-1, 1:-1], 1))[::3]
    strides = np.array([brain[0].size, brain.shape[2], 1])[:, None]
    fields = []
    for image in (fixed.data.ravel(), registered.ravel()):
        gradient = image[indices + strides] - image[indices - strides]
        # Whitening removes the preferred edge direction of thick slices.
        variances, axes = np.linalg.eigh(np.cov(gradient))
        gradient = (axes / np.sqrt(variances.clip(1e-30))) @ axes.T @ gradient
        magnitude = np.linalg.norm(gradient, axis=0)
        fields.append(gradient / (np.hypot(magnitude, np.median(magnitude)) + 1e-30))
    weight = np.square(fields).sum(axis=1).prod(axis=0).sum()
    squared_cosine = np.square((fields[0] * fields[1]).sum(axis=0)).sum() / max(weight, 1e-30)
    # The mean squared cosine of two random directions is 1/3.
    return float(max(1.5 * squared_cosine - 0.5, 0))
