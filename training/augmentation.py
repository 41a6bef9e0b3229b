"""Differences between scanners, sequences and pipelines, and the artifacts of real acquisitions."""

import numpy as np
import torch
from torch import Tensor

from nsaad_bids.networks.encoding import CSF_INTENSITY, GM_INTENSITY
from training.fields import FieldGenerator, apply_ramp, remap_intensities
from training.lesions import Head


def randomize_resolution(image: Tensor, fields: FieldGenerator, thick_slice_probability: float) -> Tensor:
    sigmas_mm = np.full(3, fields.draw_uniform(0.3, 1.0) * fields.draw_bernoulli(0.4))
    if fields.draw_bernoulli(thick_slice_probability):
        sigmas_mm[fields.rng.choice([0, 1, 2, 2, 2])] = fields.draw_uniform(1, 3)
    if not sigmas_mm.any():
        return image + fields.draw_uniform(0, 1.2) * (
            image - fields.smooth(image, 0.65 * fields.grid.spacing_mm)
        )
    return fields.smooth(image, sigmas_mm.tolist())


def add_noise(image: Tensor, fields: FieldGenerator, max_std: float) -> Tensor:
    noise = fields.draw_noise(0.7) if fields.draw_bernoulli(0.5) else torch.randn_like(image)
    return image + fields.draw_log_uniform(max_std / 10, max_std) * noise


def randomize_t1w_contrast(image: Tensor, fields: FieldGenerator) -> Tensor:
    """From MP2RAGE, with black CSF and dark GM, to spin echo, with hardly any contrast. WM stays at 1."""
    csf = fields.draw_uniform(0.03, 0.62) if fields.draw_bernoulli(0.6) else fields.draw_uniform(0.15, 0.35)
    gm = csf + (1 - csf) * fields.draw_uniform(0.4, 0.8)
    values = (0, csf, gm, 1, 1 + 3 * (1 - gm) / (1 - GM_INTENSITY) * fields.draw_uniform(0.7, 1.5))
    return remap_intensities(image, (0, CSF_INTENSITY, GM_INTENSITY, 1, 4), values)


def perturb_normalized_t1w(image: Tensor, fields: FieldGenerator) -> Tensor:
    """Add the errors that bias correction and intensity normalization leave."""
    is_poor = fields.draw_bernoulli(0.3)
    scale = 2.5 if is_poor else 1
    shading = fields.draw_uniform(0, 0.025) * fields.draw_noise(24) + fields.draw_uniform(
        0, 0.012
    ) * fields.draw_noise(12)
    # Sequences differ in how they show the deep nuclei, the brainstem and the cerebellum.
    regional = fields.draw_uniform(0, 0.03) * fields.draw_symmetric_noise(6, 12)
    knots = np.array([0, CSF_INTENSITY, 0.46, GM_INTENSITY, 0.84, 1, 2])
    jitter = np.array([0, 0.035, 0.045, 0.035, 0.03, 0.015, 0.15]) * fields.rng.standard_normal(7).clip(-2, 2)
    image = remap_intensities(
        image * (1 + scale * shading + regional), knots.tolist(), (knots + jitter).tolist()
    )
    image = add_noise(image, fields, 0.1 if is_poor else 0.04)
    return randomize_resolution(image, fields, 0.45 if is_poor else 0.08)


def draw_log_bias_field(fields: FieldGenerator) -> Tensor:
    """Smooth shading, with a chance of a surface coil's fall-off, a bright center and a linear gradient."""
    log_bias = fields.draw_uniform(0, 0.16) * fields.draw_noise(48) + fields.draw_uniform(
        0, 0.05
    ) * fields.draw_noise(24)
    if fields.draw_bernoulli(0.2):
        direction = fields.rng.standard_normal(3)
        coil_mm = (0, -20, 10) + direction / np.linalg.norm(direction) * fields.draw_uniform(90, 115)
        distance = fields.compute_distance_mm(coil_mm) / fields.draw_uniform(45, 75)
        log_bias += torch.log1p(fields.draw_uniform(0.5, 3.2) / (1 + distance**2) ** 1.5)
    if fields.draw_bernoulli(0.3):
        distance = fields.compute_distance_mm(fields.rng.normal((0, -20, 10), 10)) / fields.draw_uniform(
            35, 70
        )
        log_bias += torch.log1p(fields.draw_uniform(-0.4, 1.4) * torch.exp(-0.5 * distance**2))
    if fields.draw_bernoulli(0.3):
        log_bias += fields.transform_points(
            fields.rng.normal(0, (0.004, 0.003, 0.003, 0))[None], fields.points_mm
        )[0]
    return log_bias


def add_motion(image: Tensor, fields: FieldGenerator, severity: float) -> Tensor:
    """Replace a fraction of the k-space planes by those of the moved head. A severity of 1 is unusable."""
    rng, spacing_mm = fields.rng, fields.grid.spacing_mm
    direction = rng.standard_normal(3)
    rotation_vector = np.radians(6 * severity) * direction / np.linalg.norm(direction)
    movement = np.column_stack(
        [np.eye(3) + np.cross(np.eye(3), rotation_vector), rng.normal(0, 1.5 * severity, 3)]
    )
    points_mm = fields.transform_points(movement, fields.points_mm)
    moved = fields.sample_volume(image[None], np.linalg.inv(fields.grid.affine), points_mm)[0]
    axis = int(rng.integers(3))
    count = image.shape[axis]
    planes = np.repeat(rng.random(count) < fields.draw_uniform(0.3, 0.5), rng.integers(1, 5))[:count]
    planes &= np.abs(np.fft.fftfreq(count, spacing_mm)) > fields.draw_uniform(0.015, 0.035)
    selected = fields.to_tensor(planes).view([-1 if other == axis else 1 for other in range(3)])
    return (image + torch.fft.ifft(torch.fft.fft(moved - image, dim=axis) * selected, dim=axis)).abs()


def draw_strip_mask(head: Head, fields: FieldGenerator) -> Tensor:
    """Return what a brain extraction keeps: from cutting into the cortex and cavities to leaving skull."""
    brain = head.intracranial
    if fields.draw_bernoulli(0.4):
        tissue = brain * (head.images[0] > fields.draw_uniform(0.36, 0.5))
        brain = (
            fields.smooth(tissue, round(fields.draw_uniform(2, 5))) > fields.draw_uniform(0.2, 0.45)
        ) * brain
    margin = fields.draw_log_uniform(0.02, 0.7) * torch.exp(
        fields.draw_uniform(0, 0.4) * fields.draw_noise(12)
    )
    return fields.smooth(brain, 3.5 if fields.draw_bernoulli(0.3) else 1.5) > margin.clamp(max=0.75)


def randomize_extracranial_tissue(image: Tensor, head: Head, fields: FieldGenerator) -> Tensor:
    """Vary the scalp's brightness, the marrow and the neck."""
    outside = apply_ramp(fields.smooth(head.intracranial, 2.5), 0.3, 0.03)
    gain = fields.draw_log_uniform(0.4, 4) * torch.exp(
        fields.draw_uniform(0, 0.3) * fields.draw_noise(12, 24)
    )
    scalp = gain * image.clamp(min=0) ** fields.draw_uniform(0.7, 1.5)
    if fields.draw_bernoulli(0.3):
        diploe = apply_ramp((fields.smooth(head.intracranial, 4) - 0.1).abs(), 0.06, 0.02)
        scalp = scalp + diploe * fields.draw_uniform(0.2, 1.3) * apply_ramp(fields.draw_noise(6, 12), -1.5, 1)
    if fields.draw_bernoulli(0.3):
        body = apply_ramp(fields.points_mm[2], -95, -110) * apply_ramp(fields.draw_noise(24), -0.8, -0.6)
        scalp = torch.maximum(
            scalp, body * fields.draw_uniform(0.3, 1.5) * (1 + 0.2 * fields.draw_noise(3, 6))
        )
    return torch.lerp(image, scalp, outside)


def add_mp2rage_background(image: Tensor, head: Head, fields: FieldGenerator) -> Tensor:
    """Fill air and bone with the mid-gray noise of a ratio image."""
    no_signal = apply_ramp(head.images[0], fields.draw_uniform(0.15, 0.3), 0.06) * (1 - head.intracranial)
    noise = fields.draw_uniform(0.4, 0.9) + fields.draw_uniform(0.05, 0.25) * torch.randn_like(image)
    soft_tissue = torch.lerp(image.clamp(max=fields.draw_uniform(1, 1.4)), image, head.intracranial)
    return torch.lerp(soft_tissue, noise, no_signal)


def draw_signal_void(fields: FieldGenerator) -> Tensor:
    """Return the signal loss, from 0 to 1, around metal on the skull or in the mouth."""
    direction = fields.rng.standard_normal(3)
    center_mm = (0, -18, 8) + direction / np.linalg.norm(direction) * (75, 92, 78) * fields.draw_uniform(
        0.9, 1.15
    )
    distance = fields.compute_distance_mm(center_mm) + fields.draw_uniform(0, 3) * fields.draw_noise(12)
    return torch.exp(-((distance.clamp(min=0) / fields.draw_uniform(18, 48)) ** fields.draw_uniform(3, 8)))


def draw_cut_mask(fields: FieldGenerator) -> Tensor:
    """Return the half-space that a field of view or a defacing blanks."""
    if fields.draw_bernoulli(0.4):
        normal = fields.draw_rotation([10, 3, 3]) @ np.array([0, 0.7, -0.7])
        offset_mm = fields.draw_uniform(55, 100)
    else:
        axis = fields.rng.choice([0, 1, 2, 2])
        normal = fields.draw_rotation([10, 4, 4])[axis] * fields.rng.choice([-1, 1])
        offset_mm = (70, 88, 76)[axis] + fields.draw_uniform(-45, 25)
    plane = np.append(normal, -normal @ (0, -18, 6) - offset_mm)
    return fields.transform_points(plane[None], fields.points_mm)[0] > 0


def add_wraparound(image: Tensor, fields: FieldGenerator) -> tuple[Tensor, Tensor]:
    """Fold what lies beyond a short field of view onto its other end. Also return the folded signal."""
    axis = int(fields.rng.choice([0, 1, 1]))
    length = round(((146, 178)[axis] + fields.draw_uniform(-6, 25)) / fields.grid.spacing_mm)
    size = image.shape[axis]
    start = (size - length) // 2 + int(fields.rng.integers(-3, 4))
    indices = torch.arange(size, device=image.device).view([-1 if other == axis else 1 for other in range(3)])
    inside = (indices >= start) & (indices < start + length)
    folded = (image * (indices < start)).roll(length, axis) + (image * (indices >= start + length)).roll(
        -length, axis
    )
    return (image + folded) * inside, torch.where(inside, folded, 1)


def simulate_ct(head: Head, fields: FieldGenerator) -> Tensor:
    skull = (fields.smooth(head.intracranial, 4) > 0.08) * (1 - head.intracranial)
    soft_tissue = fields.smooth(head.images[0] > 0.12, 3) > 0.3
    brain = head.intracranial * (1 + fields.draw_uniform(0.005, 0.1) * (head.gm - head.ventricles))
    return torch.maximum(torch.maximum(brain, soft_tissue * 0.97), skull * fields.draw_uniform(1.6, 2.6))
