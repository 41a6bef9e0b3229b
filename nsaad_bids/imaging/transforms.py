"""Transforms between two spaces, and resampling through them.

A transform named ``a_to_b`` maps points of space a to space b. It therefore resamples images in the opposite
direction: ``resample(image_in_b, grid_in_a, a_to_b)``.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nsaad_bids.imaging.interpolation import map_grid, sample_points
from nsaad_bids.imaging.threads import run_in_chunks
from nsaad_bids.imaging.volume import Grid, Volume, apply_affine

# Step sizes of the fixed-point inversion of a field. Damping makes it converge where the warp expands.
INVERSION_STEPS = (1.0, 0.7, 0.7, 0.7, 0.7, 0.5, 0.5, 0.5)


@dataclass(frozen=True, eq=False)
class Transform:
    """``after @ (q + displacement(q))`` with ``q = before @ point``, all in world millimeters."""

    after: np.ndarray = field(default_factory=lambda: np.eye(4))
    displacement: Volume | None = None
    """Shape (3, x, y, z), on a grid in the space between ``before`` and ``after``."""
    before: np.ndarray = field(default_factory=lambda: np.eye(4))

    @property
    def affine(self) -> np.ndarray:
        """The transform without its displacement."""
        return self.after @ self.before

    def __call__(self, points_mm: np.ndarray) -> np.ndarray:
        """Map points of shape (..., 3)."""
        intermediate = apply_affine(self.before, points_mm)
        if self.displacement is not None:
            grid = self.displacement.grid
            voxels = np.clip(grid.to_voxels(intermediate), 0, np.array(grid.shape) - 1)
            displacement_mm = sample_voxels(self.displacement.data, np.moveaxis(voxels, -1, 0))
            intermediate = intermediate + np.moveaxis(displacement_mm, 0, -1)
        return apply_affine(self.after, intermediate)

    @cached_property
    def inverse(self) -> Transform:
        """The inverse. Its displacement field is approximated by fixed-point iteration."""
        backward = self.displacement and _invert_displacement(self.displacement)
        return Transform(np.linalg.inv(self.before), backward, np.linalg.inv(self.after))

    def compose(self, second: Transform, grid: Grid) -> Transform:
        """Return this transform followed by `second`, with the displacement field sampled on `grid`."""
        points = grid.get_points_mm()
        return Transform.from_targets(grid, second(self(points)), second.affine @ self.affine)

    @staticmethod
    def from_targets(grid: Grid, targets_mm: np.ndarray, affine: np.ndarray) -> Transform:
        """Return the transform with this affine part that maps each voxel of `grid` to its target."""
        displacement_mm = apply_affine(np.linalg.inv(affine), targets_mm) - grid.get_points_mm()
        return Transform(affine, Volume(_as_float32(np.moveaxis(displacement_mm, -1, 0)), grid.affine))

    def map_grid(self, grid: Grid, target_grid: Grid) -> np.ndarray:
        """Return each voxel of `grid` in voxel coordinates of `target_grid`, with shape (3, x, y, z)."""
        intermediate = self.displacement.affine if self.displacement else np.eye(4)
        to_field = np.linalg.inv(intermediate) @ self.before @ grid.affine
        from_field = np.linalg.inv(target_grid.affine) @ self.after @ intermediate
        out = np.empty((3, *grid.shape), np.float32)
        run_in_chunks(map_grid, grid.shape[0], to_field, self._displacement_voxels, from_field, out)
        return out

    @cached_property
    def _displacement_voxels(self) -> np.ndarray:
        if self.displacement is None:
            return np.empty((3, 0, 0, 0), np.float32)
        return transform_vectors(np.linalg.inv(self.displacement.affine), self.displacement.data)


IDENTITY = Transform()


def transform_vectors(affine: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Apply the linear part of ``affine`` to vectors of shape (3, ...)."""
    return _as_float32(np.einsum("ij,j...->i...", affine[:3, :3].astype(np.float32), vectors))


def _as_float32(data: np.ndarray) -> np.ndarray:
    """Convert to the only array type that the kernels are compiled for."""
    return np.require(data, np.float32, ["C", "W", "E"])


def _invert_displacement(displacement: Volume) -> Volume:
    forward = transform_vectors(np.linalg.inv(displacement.affine), displacement.data)
    identity = np.indices(displacement.grid.shape, dtype=np.float32)
    max_indices = identity[:, -1:, -1:, -1:]
    backward = -forward
    for step in INVERSION_STEPS:
        backward -= step * (backward + sample_voxels(forward, np.clip(identity + backward, 0, max_indices)))
    return displacement.with_data(transform_vectors(displacement.affine, backward))


def sample_voxels(
    data: np.ndarray, voxels: np.ndarray, *, nearest: bool = False, fill: float = 0.0
) -> np.ndarray:
    """Interpolate at voxel coordinates of shape (3, ...). Returns float32, or the input type if `nearest`."""
    positions = _as_float32(voxels).reshape(3, -1)
    channels = _as_float32(data).reshape(-1, *data.shape[-3:])
    out = np.empty((len(channels), positions.shape[1]), np.float32)
    for channel, values in zip(channels, out, strict=True):
        run_in_chunks(sample_points, len(values), channel, positions, nearest, float(fill), values)
    out = out.reshape(*data.shape[:-3], *voxels.shape[1:])
    return out.astype(data.dtype, copy=False) if nearest else out


def sample_volume(
    volume: Volume, points_mm: np.ndarray, *, nearest: bool = False, fill: float = 0.0
) -> np.ndarray:
    """Interpolate at world coordinates of shape (..., 3)."""
    voxels = np.moveaxis(volume.grid.to_voxels(points_mm), -1, 0)
    return sample_voxels(volume.data, voxels, nearest=nearest, fill=fill)


def resample(
    volume: Volume,
    grid: Grid,
    grid_to_volume: Transform = IDENTITY,
    *,
    nearest: bool = False,
    fill: float = 0.0,
) -> Volume:
    """Resample a volume onto a grid.

    Parameters
    ----------
    volume : Volume
    grid : Grid
    grid_to_volume : Transform
        Maps world points of `grid` to world points of `volume`.
    nearest : bool
        Use nearest-neighbor interpolation and keep the data type, instead of trilinear and float32.
    fill : float
        The value outside `volume`.
    """
    voxels = grid_to_volume.map_grid(grid, volume.grid)
    return Volume(sample_voxels(volume.data, voxels, nearest=nearest, fill=fill), grid.affine)


def resample_mask(mask: Volume, grid: Grid, grid_to_mask: Transform = IDENTITY) -> Volume:
    """Resample a binary mask trilinearly, and threshold it at 0.5."""
    return Volume(resample(mask, grid, grid_to_mask).data >= 0.5, grid.affine)
