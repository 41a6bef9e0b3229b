"""Synthetic lesions. Shapes are random fields, so no real lesion label enters training.

Each model blends the T1w, FLAIR and T2w toward a pathological tissue's intensities by that tissue's
volume fraction. Intensities are multiples of healthy white matter's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from training.fields import FieldGenerator, apply_ramp

Range = tuple[float, float]
# T1w, FLAIR and T2w.
GLIOSIS = ((0.52, 0.82), (1.25, 2.0), (1.4, 2.3))
CAVITY = ((0.16, 0.44), (0.15, 0.9), (2.2, 3.6))
EDEMA = ((0.62, 0.9), (1.4, 2.3), (1.5, 2.6))
TUMOR = ((0.45, 0.8), (1.2, 2.2), (1.3, 2.7))
NECROSIS = ((0.25, 0.6), (0.6, 2.1), (1.9, 3.6))
BLOOD = ((1.15, 1.8), (0.5, 2.2), (0.4, 2.4))


@dataclass
class Head:
    """A synthetic head in the making. Masks are volume fractions of shape (x, y, z)."""

    images: Tensor
    """Shape (3, x, y, z): T1w, FLAIR and T2w."""
    intracranial: Tensor
    ventricles: Tensor
    gm: Tensor
    wm: Tensor
    hindbrain: Tensor
    lesion: Tensor
    wmh: Tensor
    loss_weight: Tensor


@dataclass(frozen=True, eq=False)
class LesionGeometry:
    center_mm: np.ndarray
    radius_mm: float
    depth_mm: Tensor
    """Approximate signed distance to the outline: positive inside."""


def blend_tissue(
    head: Head, fields: FieldGenerator, fraction: Tensor, tissue: tuple[Range, ...], texture: float
) -> None:
    intensities = fields.to_tensor([fields.draw_uniform(*limits) for limits in tissue]).view(3, 1, 1, 1)
    pattern = fields.draw_noise(1.5, 3, 6) * fields.draw_uniform(0, texture)
    target = intensities * torch.stack([1 + pattern, 1 - pattern, 1 - pattern])
    if tissue not in (BLOOD, TUMOR):
        # Water never brightens a T1w, nor darkens a T2w.
        target[0], target[2] = (
            torch.minimum(target[0], head.images[0]),
            torch.maximum(target[2], head.images[2]),
        )
    head.images = torch.lerp(head.images, target, fraction * head.intracranial)


def get_wm_fraction(head: Head) -> Tensor:
    return apply_ramp(head.images[0], 0.66, 0.9)


def get_parenchyma_fraction(head: Head) -> Tensor:
    return apply_ramp(head.images[0], 0.33, 0.55)


def get_ventricle_wall(head: Head, fields: FieldGenerator) -> Tensor:
    """The ventricles and the ependyma, which outlasts a stroke."""
    return apply_ramp(fields.smooth(head.ventricles, fields.draw_uniform(0.8, 1.8)), 0.02, 0.2)


def simulate_chronic_stroke(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    """A cavity with glial strands and remnants of cortex, in a rim of gliosis."""
    uniform = fields.draw_uniform
    wm, parenchyma = get_wm_fraction(head), get_parenchyma_fraction(head)
    # The outline follows the gyri: an infarct may favor the cortex or the white matter.
    preference_mm = uniform(-0.6, 0.5) * min(geometry.radius_mm, 14)
    depth_mm = geometry.depth_mm + preference_mm * (fields.smooth(wm, uniform(1.5, 4)) - 0.45)
    depth_mm = torch.where(geometry.depth_mm > -8, depth_mm, geometry.depth_mm)
    edge_mm, offset_mm = uniform(0.7, 2 + geometry.radius_mm / 10), uniform(0, 2)
    gliosis = apply_ramp(depth_mm, offset_mm - edge_mm, offset_mm + edge_mm)
    gliosis = gliosis * (1 - uniform(0, 0.5) * apply_ramp(fields.draw_noise(3, 6), 0, 1.5))
    blend_tissue(
        head, fields, gliosis * parenchyma * torch.lerp(wm, parenchyma, uniform(0.4, 1)), GLIOSIS, 0.12
    )
    if fields.draw_bernoulli(0.4):
        # Wallerian degeneration fades far into the white matter, and is not traced.
        halo = apply_ramp(geometry.depth_mm, -uniform(5, 20), 0) * (1 - gliosis)
        blend_tissue(head, fields, uniform(0, 0.3) * halo * wm, GLIOSIS, 0.1)

    rim_mm = 1 + fields.draw_log_uniform(0.04, 0.6) * geometry.radius_mm
    # The rim is thick in deep white matter, and absent where the cavity opens to the surface.
    local_rim_mm = rim_mm * (0.2 + 1.6 * fields.smooth(wm, 6)) * torch.exp(0.45 * fields.draw_noise(6))
    cavity = apply_ramp(depth_mm - local_rim_mm, -0.5, uniform(0.5, 4))
    strands = apply_ramp(fields.draw_noise(1.5, 3).abs(), uniform(0.1, 0.7), 0)
    strands = strands * apply_ramp(fields.draw_noise(6, 12), uniform(-1.5, 1), 1.5) * uniform(0, 0.9)
    islands = apply_ramp(fields.draw_noise(1.5, 3, 6) - uniform(-0.5, 2), 0, uniform(0.5, 2))
    ribbon = (
        (1 - wm) * parenchyma * apply_ramp(fields.draw_noise(6, 12) - uniform(-1, 2), 0, 1) * uniform(0, 0.9)
    )
    spared = torch.maximum(torch.maximum(strands, islands * uniform(0.2, 0.9)), ribbon)
    wall = get_ventricle_wall(head, fields) * uniform(0.5, 1)
    blend_tissue(head, fields, cavity * (1 - torch.maximum(spared, wall)), CAVITY, 0.2)
    if fields.draw_bernoulli(0.25):
        # Debris lies across the former sulci too.
        head.images[0] += (
            cavity * (1 - wall) * uniform(0.05, 0.25) * apply_ramp(fields.draw_noise(1.5, 3), -1, 2)
        )
    if fields.draw_bernoulli(0.12):
        laminar_necrosis = strands * apply_ramp(fields.draw_noise(6), 0.3, 1) * apply_ramp(depth_mm, 3, 6)
        blend_tissue(head, fields, (2 * laminar_necrosis).clamp(max=1), BLOOD, 0.1)
    return (fields.smooth(depth_mm > 0, 1.5) > 0.45) & (head.ventricles < 0.5)


def simulate_lacune(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    """A small cavity, often a slit, with or without a gliotic rim."""
    uniform = fields.draw_uniform
    parenchyma = get_parenchyma_fraction(head) * (1 - head.ventricles)
    rim = apply_ramp(geometry.depth_mm, -uniform(0.5, 2), uniform(0.5, 2))
    blend_tissue(head, fields, rim * parenchyma * uniform(0.5, 1), GLIOSIS, 0.12)
    depth_mm = uniform(0, 0.45) * geometry.radius_mm
    cavity = apply_ramp(
        geometry.depth_mm + uniform(0, 1) * fields.draw_noise(1.5, 3), depth_mm - 0.6, depth_mm + 1.2
    )
    blend_tissue(
        head, fields, cavity * rim * (1 - get_ventricle_wall(head, fields)) * uniform(0.6, 1), CAVITY, 0.15
    )
    return (geometry.depth_mm > 0) & (parenchyma > 0.3)


def simulate_infarct(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    """Tissue that has lost part of its signal, with its structure intact."""
    mask = (geometry.depth_mm > 0) & (head.images[0] > 0.38) & (head.ventricles < 0.5)
    texture = 1 + fields.draw_uniform(0, 0.3) * fields.draw_noise(1.5, 3, 6)
    severity = fields.draw_uniform(0.35, 1)
    fraction = (fields.smooth(mask, fields.draw_uniform(0.6, 1.4)) * severity * texture).clamp(0, 1)
    flair = (1.6, 2.6) if severity < 0.7 else (0.3, 2.0)
    blend_tissue(head, fields, fraction, ((0.12, 0.3), flair, (2.2, 3.4)), 0.05)
    return mask


def simulate_tumor(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    """A mass that effaces the sulci, in edema that spreads through white matter."""
    uniform = fields.draw_uniform
    wm, outside_ventricles = get_wm_fraction(head), 1 - head.ventricles
    is_diffuse = fields.draw_bernoulli(0.35)
    core_depth_mm = (
        uniform(0, 0.15) * geometry.radius_mm if is_diffuse else uniform(0.2, 0.6) * geometry.radius_mm
    )
    core = apply_ramp(geometry.depth_mm - core_depth_mm, -1, uniform(1, 7)) * outside_ventricles
    spread_mm = uniform(0.3, 1.2) * min(geometry.radius_mm, 18)
    edema_depth_mm = geometry.depth_mm + spread_mm * (fields.smooth(wm, uniform(1.2, 3)) - 0.6)
    edema = apply_ramp(edema_depth_mm, -uniform(0.5, 2.5), uniform(0.5, 4)) * outside_ventricles
    edema = edema * torch.lerp(fields.smooth(wm, 1), get_parenchyma_fraction(head), uniform(0, 0.7))
    # Swollen gyri close the sulci around the mass.
    swelling = apply_ramp(geometry.depth_mm, -uniform(3, 15), 2) * uniform(0.3, 1) * outside_ventricles
    swelling = (
        swelling
        * apply_ramp(head.images[0], 0.62, 0.4)
        * apply_ramp(fields.smooth(head.intracranial, 2), 0.6, 0.9)
    )
    head.images = torch.lerp(head.images, fields.to_tensor([0.64, 1.2, 1.6]).view(3, 1, 1, 1), swelling)
    blend_tissue(head, fields, edema, EDEMA, 0.08)
    blend_tissue(head, fields, core * uniform(0.65, 1), TUMOR, 0.15)
    if not is_diffuse and fields.draw_bernoulli(0.7):
        depth_mm = geometry.depth_mm - core_depth_mm + uniform(0, 3) * fields.draw_noise(1.5, 3)
        necrosis = apply_ramp(depth_mm - uniform(2, 8), 0, uniform(1, 4)) * core
        blend_tissue(head, fields, necrosis, NECROSIS, 0.25)
        if fields.draw_bernoulli(0.3):
            blend_tissue(head, fields, necrosis * apply_ramp(fields.draw_noise(3), 0.3, 1.5), BLOOD, 0.1)
    return fields.smooth(torch.maximum(edema, 2 * core) > 0.3, 1.2) > 0.42


def simulate_resection(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    """A sharply bounded cavity of CSF, or of zeros where a lesion was masked out."""
    if fields.draw_bernoulli(0.5):
        rim = apply_ramp(geometry.depth_mm, -fields.draw_uniform(1, 4), 1) * get_wm_fraction(head)
        blend_tissue(head, fields, rim * fields.draw_uniform(0.2, 0.8), GLIOSIS, 0.1)
    t1w = (0.0, 0.001) if fields.draw_bernoulli(0.2) else (0.12, 0.32)
    fraction = apply_ramp(geometry.depth_mm, -0.8, 0.8)
    blend_tissue(head, fields, fraction, (t1w, (0.05, 0.5), (2.4, 3.8)), 0.1)
    return (geometry.depth_mm > 0) & (head.ventricles < 0.5)


def simulate_hemorrhage(head: Head, geometry: LesionGeometry, fields: FieldGenerator) -> Tensor:
    mask = (geometry.depth_mm > 0) & (fields.smooth(head.intracranial, 2) > 0.9) & (head.ventricles < 0.5)
    blend_tissue(head, fields, fields.smooth(mask, fields.draw_uniform(0.6, 1.4)), BLOOD, 0.1)
    return mask


@dataclass(frozen=True)
class LesionType:
    simulate: Callable[[Head, LesionGeometry, FieldGenerator], Tensor]
    frequency: float
    volume_ml: Range
    """Of the ellipsoid, part of which may lie outside the brain. Sampled log-uniformly."""
    sites: tuple[str, ...]
    mass_effect: Range = (0, 0)
    """The displacement of the surrounding tissue, as a fraction of the radius. Negative is retraction."""
    anisotropy: float = 0.3
    """Standard deviation of the log of the ellipsoid's axes."""
    midline_crossing_probability: float = 0.0


LESION_TYPES = (
    LesionType(simulate_chronic_stroke, 0.17, (40, 600), ("mca", "mca", "mca", "cerebral"), (-0.22, 0)),
    LesionType(
        simulate_chronic_stroke, 0.20, (2, 50), ("mca", "anywhere", "anywhere", "deep"), (-0.3, 0), 0.4
    ),
    LesionType(
        simulate_lacune,
        0.18,
        (0.12, 8),
        ("deep", "deep", "deep", "white", "white", "brainstem"),
        (-0.3, 0),
        0.55,
    ),
    LesionType(
        simulate_infarct, 0.15, (0.25, 8), ("anywhere", "anywhere", "deep", "midline"), (0, 0), 0.4, 1
    ),
    LesionType(simulate_infarct, 0.07, (8, 250), ("anywhere", "mca"), (-0.05, 0.05), 0.35, 0.3),
    LesionType(simulate_tumor, 0.15, (10, 330), ("cerebral", "cerebral", "white"), (0, 0.35), 0.25, 0.4),
    LesionType(simulate_resection, 0.04, (5, 150), ("anywhere", "cerebral"), (-0.1, 0), 0.25, 0.2),
    LesionType(simulate_resection, 0.01, (300, 4000), ("cerebral",), (0, 0), 0.2, 0.3),
    LesionType(simulate_hemorrhage, 0.03, (0.5, 40), ("white", "deep", "anywhere"), (0, 0.15), 0.25, 0.5),
)
