"""Voxel grids, and arrays with their affines. World coordinates are RAS+ millimeters."""

from dataclasses import dataclass
from itertools import product

import numpy as np

Box = tuple[slice, ...]


def apply_affine(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Map points of shape (..., 3) through a 4 x 4 matrix."""
    return points @ affine[:3, :3].T + affine[:3, 3]


def build_translation(offset: np.ndarray | tuple[float, ...]) -> np.ndarray:
    """Return the 4 x 4 matrix of a translation."""
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    return matrix


def get_bounding_box(mask: np.ndarray, margin: int | np.ndarray = 0) -> Box:
    """Return the bounding box of a nonempty mask, padded by `margin` voxels within the array's bounds."""
    box = []
    for axis, axis_margin in enumerate(np.broadcast_to(margin, 3)):
        occupied = np.flatnonzero(mask.any(axis=tuple(other for other in range(3) if other != axis)))
        box.append(
            slice(max(occupied[0] - axis_margin, 0), min(occupied[-1] + 1 + axis_margin, mask.shape[axis]))
        )
    return tuple(box)


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape and the position of a voxel array."""

    shape: tuple[int, ...]
    affine: np.ndarray
    """Voxel indices to world millimeters."""

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def to_world(self, voxels: np.ndarray) -> np.ndarray:
        return apply_affine(self.affine, voxels)

    def to_voxels(self, points_mm: np.ndarray) -> np.ndarray:
        return apply_affine(np.linalg.inv(self.affine), points_mm)

    def get_points_mm(self) -> np.ndarray:
        """Return the center of every voxel, with shape (x, y, z, 3)."""
        return self.to_world(np.moveaxis(np.indices(self.shape, dtype=float), 0, -1))

    def get_corners_mm(self) -> np.ndarray:
        """Return the centers of the corner voxels, with shape (8, 3)."""
        return self.to_world(np.array(list(product(*((0, size - 1) for size in self.shape)))))

    def get_enclosing_box(self, points_mm: np.ndarray, margin_mm: float = 0) -> Box:
        """Return the box of this grid that contains the points, of shape (n, 3), and a margin."""
        voxels = self.to_voxels(points_mm)
        low = np.floor(voxels.min(axis=0) - margin_mm / self.spacing_mm)
        high = np.ceil(voxels.max(axis=0) + margin_mm / self.spacing_mm) + 1
        return tuple(map(slice, *np.clip([low, high], 0, self.shape).astype(int).tolist(), strict=True))

    def crop(self, box: Box) -> Grid:
        shape = tuple(int(axis_slice.stop - axis_slice.start) for axis_slice in box)
        return Grid(shape, self.affine @ build_translation(tuple(axis_slice.start for axis_slice in box)))

    def pad(self, voxels: int) -> Grid:
        return self.crop(tuple(slice(-voxels, size + voxels) for size in self.shape))

    def with_spacing(self, spacing_mm: float | np.ndarray) -> Grid:
        """Return a grid with the same center and axes, which preserves left-right symmetry."""
        step = spacing_mm / self.spacing_mm
        extent = np.array(self.shape) - 1
        steps = np.round(extent / step).astype(int)
        affine = self.affine @ build_translation((extent - steps * step) / 2) @ np.diag([*step, 1])
        return Grid(tuple((steps + 1).tolist()), affine)

    def matches(self, other: Grid) -> bool:
        # Headers hold float32, so an affine that another program has rewritten differs by rounding.
        return self.shape == other.shape and np.allclose(self.affine, other.affine, atol=1e-3)


@dataclass(frozen=True, eq=False)
class Volume:
    """An array with its voxel-to-world affine."""

    data: np.ndarray
    """Shape (x, y, z), with any further axis, such as a vector's components, in front."""
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.data.shape[-3:], self.affine)

    def with_data(self, data: np.ndarray) -> Volume:
        return Volume(data, self.affine)

    def crop(self, box: Box) -> Volume:
        return Volume(
            np.ascontiguousarray(self.data[..., box[0], box[1], box[2]]), self.grid.crop(box).affine
        )
