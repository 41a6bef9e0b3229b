"""Random numbers, smooth random fields and filters on one template-space grid."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nsaad_bids.networks.encoding import NetworkGrid

NOISE_SIGMAS_MM = (0.7, 1.5, 3, 6, 12, 24, 48)
# Random fields are cut at random offsets from one larger field for each sigma.
NOISE_MARGIN_VOXELS = 64


class FieldGenerator:
    """Scalars come from numpy, so that drawing one never waits for the GPU."""

    def __init__(self, grid: NetworkGrid, device: torch.device, seed: int) -> None:
        self.grid, self.device, self.rng = grid, device, np.random.default_rng(seed)
        axes = [
            self.to_tensor(grid.affine[axis, 3] + grid.spacing_mm * np.arange(size))
            for axis, size in enumerate(grid.shape)
        ]
        self.points_mm = torch.stack(torch.meshgrid(*axes, indexing="ij"))
        shape = [size + NOISE_MARGIN_VOXELS for size in grid.shape]
        self._noise_bank = {sigma_mm: self._generate_noise(shape, sigma_mm) for sigma_mm in NOISE_SIGMAS_MM}

    def _generate_noise(self, shape: Sequence[int], sigma_mm: float) -> Tensor:
        frequencies = torch.meshgrid(
            *(torch.fft.fftfreq(size, self.grid.spacing_mm, device=self.device) for size in shape),
            indexing="ij",
        )
        gain = torch.exp(-2 * (torch.pi * sigma_mm) ** 2 * torch.stack(frequencies).square().sum(0))
        field = torch.fft.ifftn(torch.fft.fftn(torch.randn(shape, device=self.device)) * gain).real
        return (field - field.mean()) / field.std()

    def to_tensor(self, values: object) -> Tensor:
        return torch.tensor(np.asarray(values, np.float32)).to(self.device, non_blocking=True)

    def draw_uniform(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def draw_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def draw_bernoulli(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def draw_rotation(self, std_degrees: Sequence[float]) -> np.ndarray:
        """Return a 3 x 3 rotation whose rotation vector is normal, truncated at 2.5 standard deviations."""
        vector = np.radians(std_degrees) * self.rng.standard_normal(3).clip(-2.5, 2.5)
        return torch.linalg.matrix_exp(torch.tensor(np.cross(np.eye(3), vector))).numpy()

    def draw_noise(self, *sigmas_mm: float) -> Tensor:
        """Return a Gaussian random field of unit variance, with one of these correlation scales."""
        field = self._noise_bank[sigmas_mm[self.rng.integers(len(sigmas_mm))]]
        x, y, z = self.rng.integers(NOISE_MARGIN_VOXELS, size=3).tolist()
        size_x, size_y, size_z = self.grid.shape
        return field[x : x + size_x, y : y + size_y, z : z + size_z] * float(self.rng.choice([-1, 1]))

    def draw_symmetric_noise(self, *sigmas_mm: float) -> Tensor:
        noise = self.draw_noise(*sigmas_mm)
        return (noise + noise.flip(0)) * 0.7

    def draw_displacement(self, sigma_mm: float, std_mm: float) -> Tensor:
        return torch.stack([self.draw_noise(sigma_mm) for _ in range(3)]) * std_mm

    def compute_distance_mm(self, center_mm: np.ndarray, metric: np.ndarray | None = None) -> Tensor:
        matrix = np.eye(3) if metric is None else metric
        affine = np.column_stack([matrix, -matrix @ center_mm])
        return self.transform_points(affine, self.points_mm).square().sum(0).sqrt()

    def transform_points(self, affine: np.ndarray, points: Tensor) -> Tensor:
        """Apply the rows of an affine of shape (n, 4) to points of shape (3, x, y, z)."""
        columns = self.to_tensor(affine[:3].T)[..., None, None, None]
        mapped = torch.addcmul(columns[3], columns[0], points[0])
        return mapped.addcmul_(columns[1], points[1]).addcmul_(columns[2], points[2])

    def smooth(self, data: Tensor, sigma_mm: float | Sequence[float]) -> Tensor:
        """Apply a Gaussian filter to the last three axes, as three matrix products."""
        sigmas = np.broadcast_to(sigma_mm, 3) / self.grid.spacing_mm
        along_x, along_y, along_z = (
            _build_gaussian_matrix(size, round(float(sigma), 1), self.device)
            for size, sigma in zip(data.shape[-3:], sigmas, strict=True)
        )
        smoothed = along_y @ (data.float() @ along_z.T)
        return (along_x @ smoothed.flatten(-2)).reshape(data.shape)

    def sample_volume(self, data: Tensor, template_to_voxel: np.ndarray, points_mm: Tensor) -> Tensor:
        """Interpolate data of shape (channels, x, y, z) trilinearly at template points. Outside is zero."""
        scale = 2 / (np.array(data.shape[1:]) - 1)
        to_unit_cube = scale[:, None] * template_to_voxel[:3] - np.eye(4)[3]
        coordinates = self.transform_points(to_unit_cube[::-1], points_mm).permute(1, 2, 3, 0)
        return functional.grid_sample(data[None], coordinates[None], align_corners=True)[0]


@cache
def _build_gaussian_matrix(size: int, sigma_voxels: float, device: torch.device) -> Tensor:
    indices = torch.arange(size, device=device)
    weights = torch.exp(-0.5 * ((indices[:, None] - indices) / max(sigma_voxels, 0.1)) ** 2)
    return weights / weights.sum(1, keepdim=True)


def apply_ramp(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    """Map values linearly to 0..1, and clamp them. ``one_at`` may lie below ``zero_at``."""
    return ((values - zero_at) / (one_at - zero_at)).clamp_(0, 1)


def remap_intensities(image: Tensor, knots: Sequence[float], values: Sequence[float]) -> Tensor:
    """Apply a piecewise linear map, which is constant beyond the knots."""
    result = torch.full_like(image, values[0])
    for low, high, step in zip(knots, knots[1:], np.diff(values), strict=False):
        result.add_(image.clamp(low, high) - low, alpha=float(step / (high - low)))
    return result
