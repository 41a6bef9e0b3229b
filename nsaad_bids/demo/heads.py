"""Synthetic heads: the atlas's mean head with a random deformation, pose, bias field and noise."""

from dataclasses import dataclass

import numpy as np
from nibabel.eulerangles import euler2mat

from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

FIELD_OF_VIEW_MM = np.array([184.0, 220, 184])
HEAD_CENTER_MM = (0, -18, 8)
WM_INTENSITY = 600


@dataclass(frozen=True)
class Lesion:
    """A spherical lesion of uniform intensity."""

    centre_mm: tuple[float, float, float]
    """In the template's space, where negative x is left."""
    radius_mm: float
    intensity: float = 0.25
    """Relative to WM."""


def _generate_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], sigma_voxels: float
) -> np.ndarray:
    noise = apply_gaussian_filter(rng.standard_normal(shape, np.float32), sigma_voxels)
    return noise / noise.std()


def generate_synthetic_head(
    seed: int, spacing_mm: float = 2.0, lesion: Lesion | None = None
) -> tuple[Volume, Volume]:
    """Return a whole head and its lesion mask. `seed` determines the anatomy, at any spacing and lesion."""
    rng = np.random.default_rng(seed)
    atlas = load_builtin_atlas()
    # Unsharp masking restores the sulci that averaging has blurred, and noise makes them subject-specific.
    anatomy = atlas.head + atlas.brain * (atlas.head - apply_gaussian_filter(atlas.head, 1.5))
    anatomy *= 1 + 0.04 * _generate_smooth_noise(rng, anatomy.shape, 1.2)
    coarse = atlas.grid.with_spacing(8.0)
    pose = np.eye(4)
    pose[:3, :3] = euler2mat(*np.radians(rng.uniform(-6, 6, 3))) * rng.uniform(1.04, 1.14, 3)
    pose[:3, 3] = HEAD_CENTER_MM + rng.uniform(-3, 3, 3)
    scan_to_template = Transform(
        before=pose,
        displacement=Volume(1.2 * _generate_smooth_noise(rng, (3, *coarse.shape), 1.5), coarse.affine),
    )
    bias_field = Volume(np.exp(0.04 * _generate_smooth_noise(rng, coarse.shape, 8.0)), coarse.affine)

    shape = np.rint(FIELD_OF_VIEW_MM / spacing_mm).astype(int)
    grid = Grid(tuple(shape.tolist()), np.diag([*[spacing_mm] * 3, 1]) @ build_translation(-(shape - 1) / 2))
    head = resample(atlas.to_volume(anatomy.clip(0)), grid, scan_to_template).data
    lesion_fraction = np.zeros_like(head)
    if lesion is not None:
        distance = np.linalg.norm(atlas.grid.get_points_mm() - lesion.centre_mm, axis=-1)
        sphere = np.clip((lesion.radius_mm - distance) / 2 + 0.5, 0, 1) * atlas.brain
        lesion_fraction = resample(atlas.to_volume(sphere), grid, scan_to_template).data
        head += lesion_fraction * (lesion.intensity - head)
    head *= resample(bias_field, grid, scan_to_template, fill=1).data
    head = np.hypot(head + 0.015 * rng.standard_normal(head.shape, np.float32), 0.01)
    return Volume(np.rint(WM_INTENSITY * head), grid.affine), Volume(lesion_fraction >= 0.5, grid.affine)
