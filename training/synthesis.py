"""Synthetic patients: a healthy subject, deformed, aged, rendered in three contrasts and lesioned."""

import numpy as np
import torch
from torch import Tensor

from nsaad_bids.networks.encoding import CSF_INTENSITY, GM_INTENSITY
from training.datasets import Priors, Subject
from training.fields import FieldGenerator, apply_ramp, remap_intensities
from training.lesions import (
    LESION_TYPES,
    Head,
    LesionGeometry,
    LesionType,
    blend_tissue,
    get_parenchyma_fraction,
    get_wm_fraction,
)

WMH = ((0.6, 0.88), (1.3, 2.0), (1.4, 2.2))
# A lesion of this volume has a loss weight of 1 for each voxel; a smaller one has more.
REFERENCE_VOLUME_ML = 30.0
FLOW_STEP_COUNT = 3
BILATERAL_PROBABILITY = 0.05


class HeadSynthesizer:
    def __init__(self, fields: FieldGenerator, priors: Priors) -> None:
        self.fields, self.priors = fields, priors
        self.compartments = fields.sample_volume(
            priors.compartments, priors.atlas.template_to_voxel, fields.points_mm
        )

    def draw_template_points(self, misalignment_mm: float) -> Tensor:
        """Return the grid's points under a random residual affine, and a left-right flip half of the time."""
        fields = self.fields
        linear = fields.draw_rotation([1.2 * misalignment_mm, 0.6 * misalignment_mm, 0.6 * misalignment_mm])
        linear = linear * np.exp(0.02 * misalignment_mm * fields.rng.standard_normal(3))
        linear[0] *= fields.rng.choice([-1, 1])
        offset = misalignment_mm * fields.rng.standard_normal(3) * (0.5, 1, 1)
        return fields.transform_points(np.column_stack([linear, offset]), fields.points_mm)

    def generate_head(
        self, subject: Subject, points_mm: Tensor, lesion_count: int, right_side_only: bool = False
    ) -> Head:
        """Synthesize one head. With ``right_side_only``, the right hemisphere supplies both sides."""
        fields, channels = self.fields, subject.stack_channels()
        # The grid's x axis may run either way through the subject; displacements are along the grid's.
        handedness = torch.sign(points_mm[0, -1, 0, 0] - points_mm[0, 0, 0, 0])
        off_midline = apply_ramp(fields.points_mm[0].abs(), -8, 16)
        points_mm = (
            points_mm
            + fields.draw_displacement(24, fields.draw_uniform(0, 1.5))
            + off_midline
            * (
                fields.draw_displacement(12, fields.draw_uniform(0.3, 1.6))
                + fields.draw_displacement(6, fields.draw_uniform(0.5 if right_side_only else 0, 1.1))
            )
        )

        def sample_subject(points: Tensor) -> Tensor:
            if right_side_only:
                points = torch.cat([points[:1].abs(), points[1:]])
            return fields.sample_volume(channels, subject.template_to_voxel, points)

        skull_image, intracranial, ventricles, *_ = sample_subject(points_mm)
        lesions = [lesion for _ in range(lesion_count) for lesion in self._draw_lesions()]
        displacement = self._compute_internal_displacement(ventricles, lesions, is_aged=right_side_only)
        displacement[0] *= handedness
        image, brain, ventricles, gm, wm, hindbrain = sample_subject(points_mm + displacement)
        # The brain moves inside a rigid skull, and CSF fills what it leaves.
        image = torch.lerp(torch.full_like(image, fields.draw_uniform(0.15, 0.3)), image, brain)
        image = torch.lerp(skull_image, image, intracranial)
        if not right_side_only and fields.draw_bernoulli(0.4):
            image = self._widen_sulci(image, intracranial)
        elif fields.draw_bernoulli(0.2):
            # Young, swollen or thickly sliced brains show hardly any sulcal CSF.
            filling = (
                fields.draw_uniform(0.2, 0.8)
                * intracranial
                * apply_ramp(fields.smooth(ventricles, 2), 0.1, 0)
            )
            image = torch.lerp(image, image.clamp(min=0.6), filling)
        if fields.draw_bernoulli(0.35):
            image = self._add_meninges(image, intracranial)
        zeros = torch.zeros_like(image)
        images = self._render_contrasts(image, intracranial, ventricles)
        head = Head(images, intracranial, ventricles, gm, wm, hindbrain, zeros, zeros, zeros + 1)
        if fields.draw_bernoulli(0.45):
            self._add_wmh(head)
        if fields.draw_bernoulli(0.3):
            self._add_perivascular_spaces(head)
        for lesion_type, geometry in lesions:
            mask = lesion_type.simulate(head, geometry, fields) & (intracranial > 0.5)
            volume_ml = mask.sum() * fields.grid.spacing_mm**3 / 1000
            weight = (REFERENCE_VOLUME_ML / (volume_ml + 0.2)).clamp(min=0.3) ** 0.5
            head.loss_weight = torch.where(geometry.depth_mm > -3, weight, head.loss_weight)
            head.lesion = torch.maximum(head.lesion, mask.float())
        head.wmh = head.wmh * (1 - head.lesion)
        return head

    def _draw_lesions(self) -> list[tuple[LesionType, LesionGeometry]]:
        rng = self.fields.rng
        lesion_type = LESION_TYPES[
            rng.choice(len(LESION_TYPES), p=[entry.frequency for entry in LESION_TYPES])
        ]
        sites = self.priors.sites_mm[lesion_type.sites[rng.integers(len(lesion_type.sites))]]
        center_mm = sites[rng.integers(len(sites))]
        volume_ml = self.fields.draw_log_uniform(*lesion_type.volume_ml)
        is_bilateral = volume_ml < 30 and self.fields.draw_bernoulli(BILATERAL_PROBABILITY)
        centers = [center_mm, center_mm * (-1, 1, 1)][: 1 + is_bilateral]
        return [(lesion_type, self._draw_geometry(lesion_type, center, volume_ml)) for center in centers]

    def _draw_geometry(
        self, lesion_type: LesionType, center_mm: np.ndarray, volume_ml: float
    ) -> LesionGeometry:
        """An ellipsoid with a smooth to ragged outline, on one side of the falx and the tentorium."""
        fields, radius_mm = self.fields, 6.2 * volume_ml ** (1 / 3)
        log_axes = lesion_type.anisotropy * fields.rng.standard_normal(3).clip(-2, 2)
        if fields.draw_bernoulli(0.5):
            # Many infarcts are flat against the lateral ventricle or the insula.
            log_axes, rotation = np.sort(log_axes)[[2, 0, 1]], fields.draw_rotation([30, 12, 12])
        else:
            rotation = fields.draw_rotation([90, 90, 90])
        metric = np.exp(log_axes - log_axes.mean())[:, None] * rotation
        depth_mm = radius_mm - fields.compute_distance_mm(center_mm, metric)
        raggedness = fields.draw_uniform(0.15, 1)
        for sigma_mm in (3, 6, 12):
            depth_mm.add_(
                fields.draw_noise(sigma_mm), alpha=raggedness * min(0.55 * sigma_mm, 0.22 * radius_mm)
            )
        atlas = self.priors.atlas
        x, y, z = np.rint(atlas.template_to_voxel[:3] @ [*center_mm, 1]).astype(int).tolist()
        membership = self.priors.compartments[:, x, y, z]
        if fields.draw_bernoulli(lesion_type.midline_crossing_probability):
            membership = torch.cat([membership[:2].amax().expand(2), membership[2:]])
        allowed = fields.smooth((self.compartments * membership.view(3, 1, 1, 1)).sum(0), 3)
        barrier_mm = (
            8 * (allowed - 0.6)
            + 100 * (allowed - 0.85).clamp(min=0) * 4
            - 100 * (0.1 - allowed).clamp(min=0) * 3
        )
        return LesionGeometry(center_mm, radius_mm, torch.minimum(depth_mm, barrier_mm))

    def _compute_internal_displacement(
        self, ventricles: Tensor, lesions: list[tuple[LesionType, LesionGeometry]], is_aged: bool
    ) -> Tensor:
        """Return sampling offsets in mm for ventricular enlargement, brain shrinkage and mass effect."""
        fields = self.fields
        displacement = torch.zeros_like(fields.points_mm)
        enlargement_mm = fields.draw_uniform(0, 4 if is_aged else 13) * fields.draw_bernoulli(0.5)
        enlargement = (enlargement_mm * (1 + 0.2 * fields.draw_noise(24))).clamp(min=0)
        for lesion_type, geometry in lesions:
            shift_mm = fields.draw_uniform(*lesion_type.mass_effect) * min(geometry.radius_mm, 35)
            if abs(shift_mm) < 0.3:
                continue
            sigma_mm = round(max(geometry.radius_mm / 2, 3))
            proximity = fields.smooth(geometry.depth_mm > 0, sigma_mm)
            displacement += shift_mm * _compute_unit_gradient(proximity)
            if shift_mm < 0:
                # Ex vacuo dilation of the ventricle beside a stroke.
                same_side = apply_ramp(fields.points_mm[0] * float(np.sign(geometry.center_mm[0])), -2, 4)
                nearness = apply_ramp(geometry.depth_mm, -fields.draw_uniform(20, 50), 0)
                extra_mm = fields.draw_uniform(0.1, 1) * min(2 + geometry.radius_mm / 2.5, 14)
                enlargement = enlargement + extra_mm * fields.smooth(same_side * nearness, 4)
        wide = _compute_unit_gradient(fields.smooth(ventricles, 9))
        # Otherwise the flow would converge on the septum, and thicken it.
        wide[0] *= apply_ramp(fields.points_mm[0].abs(), 6, 18)
        velocity = (0.5 * _compute_unit_gradient(fields.smooth(ventricles, 4)) + 0.7 * wide) * enlargement
        template_to_voxel = np.linalg.inv(fields.grid.affine)
        for _ in range(FLOW_STEP_COUNT):
            step = fields.sample_volume(velocity, template_to_voxel, fields.points_mm + displacement)
            displacement += step / FLOW_STEP_COUNT
        if fields.draw_bernoulli(0.35):
            shrinkage = fields.draw_uniform(0, 0.055) * (1 + 0.4 * fields.draw_symmetric_noise(24))
            displacement += shrinkage * (fields.points_mm - fields.to_tensor([0, -20, -20]).view(3, 1, 1, 1))
        return displacement

    def _widen_sulci(self, image: Tensor, intracranial: Tensor) -> Tensor:
        fields = self.fields
        darkness = fields.smooth(apply_ramp(image, 0.62, 0.3), fields.draw_uniform(0.9, 1.6))
        atrophy = fields.draw_uniform(0.3, 1.6) * (1 + 0.35 * fields.draw_symmetric_noise(12, 24)).clamp(
            min=0
        )
        fraction = (atrophy * darkness).clamp(max=1) * intracranial * apply_ramp(image, 0.95, 0.7)
        return torch.lerp(image, image.clamp(max=CSF_INTENSITY), fraction)

    def _add_meninges(self, image: Tensor, intracranial: Tensor) -> Tensor:
        """Add dura, veins and remnants of fat to the CSF under the skull, as in a sharp whole head."""
        fields = self.fields
        shell = (
            apply_ramp(fields.smooth(intracranial, 2), fields.draw_uniform(0.65, 0.9), 0.55) * intracranial
        )
        patches = apply_ramp(fields.draw_noise(1.5, 3, 6), fields.draw_uniform(-1.5, 1), 1.5)
        return torch.lerp(image, image.clamp(min=fields.draw_log_uniform(0.45, 1.4)), shell * patches)

    def _render_contrasts(self, t1w: Tensor, intracranial: Tensor, ventricles: Tensor) -> Tensor:
        """Render FLAIR and T2w from the partial volumes of CSF, GM and WM that the T1w implies."""
        fields, uniform = self.fields, self.fields.draw_uniform
        knots = (CSF_INTENSITY, uniform(0.45, 0.58), GM_INTENSITY + 0.03, 1.0, 1.3)
        flair_gm, t2w_gm, t2w_csf = uniform(1.08, 1.45), uniform(1.2, 1.7), uniform(2.2, 3.8)
        flair = remap_intensities(
            t1w, knots, (uniform(0.05, 0.5), flair_gm * uniform(0.75, 1), flair_gm, 1, 0.9)
        )
        t2w = remap_intensities(t1w, knots, (t2w_csf, t2w_gm + uniform(0.1, 0.5), t2w_gm, 1, 0.85))
        # Limbic cortex is brighter, and iron-rich nuclei darker, on both sides alike.
        regional = 1 + uniform(0.02, 0.12) * fields.draw_symmetric_noise(6, 12) * apply_ramp(t1w, 1.1, 0.75)
        ependyma = apply_ramp(fields.smooth(ventricles, uniform(1, 2)), 0.03, 0.3) * apply_ramp(
            t1w, 0.3, 0.55
        )
        flair = flair * regional + ependyma * uniform(0, 0.6) * (1 + 0.5 * fields.draw_symmetric_noise(6))
        return torch.lerp(t1w.expand(3, -1, -1, -1), torch.stack([t1w, flair, t2w * regional]), intracranial)

    def _add_wmh(self, head: Head) -> None:
        """Add periventricular caps and bands, and scattered deep foci, to both hemispheres."""
        fields, uniform = self.fields, self.fields.draw_uniform
        x, y, z = fields.points_mm[0].abs(), fields.points_mm[1], fields.points_mm[2]
        # Spares the corpus callosum, the basal ganglia, the thalami and the hindbrain.
        deep_nuclei = apply_ramp(z, 22, 14) * apply_ramp((y + 8).abs(), 30, 24) * apply_ramp(x, 38, 32)
        wm = fields.smooth(get_wm_fraction(head), 1.5)
        territory = (
            apply_ramp(x, 7, 14) * apply_ramp(z, -12, 0) * (1 - deep_nuclei) * apply_ramp(wm, 0.4, 0.75)
        )
        burden = uniform(0, 1)
        periventricular = fields.smooth(head.ventricles * apply_ramp(z, -5, 5), round(3 + 6 * burden))
        horns = apply_ramp((y + 14).abs(), 15, 38)
        score = periventricular.sqrt() * (3.2 + 2.2 * horns) * uniform(0.6, 1.2) + burden * 1.3 * apply_ramp(
            fields.smooth(wm, 5), 0.55, 0.9
        )
        score = (
            score
            + 0.3 * fields.draw_symmetric_noise(6, 12)
            + 0.2 * fields.draw_noise(6)
            + uniform(0.25, 0.6) * fields.draw_noise(1.5, 3)
        )
        threshold = 2.1 - 0.4 * burden
        fraction = apply_ramp(score, threshold - 0.15, threshold + uniform(0.15, 0.9)) * territory
        blend_tissue(head, fields, fraction * get_parenchyma_fraction(head), WMH, 0.08)
        head.wmh = (fraction > 0.3).float()

    def _add_perivascular_spaces(self, head: Head) -> None:
        fields = self.fields
        threshold = fields.draw_uniform(2.0, 3.0) - 0.3 * fields.draw_symmetric_noise(12)
        fraction = apply_ramp(fields.draw_noise(0.7) - threshold, 0, 0.8) * apply_ramp(
            head.images[0], 0.7, 0.85
        )
        blend_tissue(
            head, fields, fraction * fields.draw_uniform(0.3, 0.9), ((0.3, 0.5), (0.6, 1), (2, 3)), 0
        )


def _compute_unit_gradient(field: Tensor) -> Tensor:
    """Return the gradient, scaled so that its largest component is 1."""
    gradient = torch.stack(torch.gradient(field))
    return gradient / gradient.abs().amax().clamp(min=1e-6)
