"""Interpolation kernels. Coordinates are voxel indices; a volume extends half a voxel past its last index."""

import numba
import numpy as np

from nsaad_bids.imaging.threads import jit_kernel

_inline = numba.njit(inline="always")


@_inline
def _locate_cell(position: float, size: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the two neighboring indices and the second's weight. Unsigned indices skip wraparound."""
    position = min(max(position, 0.0), size - 1.0)
    low = int(position)
    return np.uint64(low), np.uint64(min(low + 1, size - 1)), np.float32(position - low)


@_inline
def _interpolate_trilinear(data: np.ndarray, x: float, y: float, z: float) -> np.float32:
    x0, x1, dx = _locate_cell(x, data.shape[0])
    y0, y1, dy = _locate_cell(y, data.shape[1])
    z0, z1, dz = _locate_cell(z, data.shape[2])
    a = data[x0, y0, z0] + dz * (data[x0, y0, z1] - data[x0, y0, z0])
    b = data[x0, y1, z0] + dz * (data[x0, y1, z1] - data[x0, y1, z0])
    c = data[x1, y0, z0] + dz * (data[x1, y0, z1] - data[x1, y0, z0])
    d = data[x1, y1, z0] + dz * (data[x1, y1, z1] - data[x1, y1, z0])
    lower = a + dy * (b - a)
    return lower + dx * (c + dy * (d - c) - lower)


@jit_kernel
def sample_points(
    start: int, stop: int, data: np.ndarray, voxels: np.ndarray, nearest: bool, fill: float, out: np.ndarray
) -> None:
    """Set ``out[n] = data(voxels[:, n])``, or `fill` outside the volume."""
    size_x, size_y, size_z = data.shape
    for n in range(start, stop):
        x, y, z = voxels[0, n], voxels[1, n], voxels[2, n]
        if not (-0.5 <= x < size_x - 0.5 and -0.5 <= y < size_y - 0.5 and -0.5 <= z < size_z - 0.5):
            out[n] = fill
        elif nearest:
            out[n] = data[int(x + 0.5), int(y + 0.5), int(z + 0.5)]
        else:
            out[n] = _interpolate_trilinear(data, x, y, z)


@jit_kernel
def map_grid(
    start: int, stop: int, to_field: np.ndarray, field: np.ndarray, from_field: np.ndarray, out: np.ndarray
) -> None:
    """Set ``out[:, i, j, k] = from_field(q + field(q))`` with ``q = to_field(i, j, k)``.

    `field` is in its own voxel units and is extended by its edge values. An empty field is the identity.
    """
    field_x, field_y, field_z = field[0], field[1], field[2]
    a, b = to_field, from_field
    for i in range(start, stop):
        for j in range(out.shape[2]):
            for k in range(out.shape[3]):
                x = a[0, 0] * i + a[0, 1] * j + a[0, 2] * k + a[0, 3]
                y = a[1, 0] * i + a[1, 1] * j + a[1, 2] * k + a[1, 3]
                z = a[2, 0] * i + a[2, 1] * j + a[2, 2] * k + a[2, 3]
                if field.size:
                    x, y, z = (
                        x + _interpolate_trilinear(field_x, x, y, z),
                        y + _interpolate_trilinear(field_y, x, y, z),
                        z + _interpolate_trilinear(field_z, x, y, z),
                    )
                out[0, i, j, k] = b[0, 0] * x + b[0, 1] * y + b[0, 2] * z + b[0, 3]
                out[1, i, j, k] = b[1, 0] * x + b[1, 1] * y + b[1, 2] * z + b[1, 3]
                out[2, i, j, k] = b[2, 0] * x + b[2, 1] * y + b[2, 2] * z + b[2, 3]
