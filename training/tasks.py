"""The training tasks: each names its networks, generates their examples and computes their losses."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import permutations, product
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nsaad_bids.networks import encoding
from nsaad_bids.networks.encoding import Label, LesionOutput, LocalizerOutput, NetworkGrid, TissueOutput
from nsaad_bids.networks.graph import Graph, build_unet
from training import augmentation
from training.datasets import Subject, load_priors, load_subjects
from training.fields import FieldGenerator, apply_ramp
from training.lesions import Head
from training.synthesis import HeadSynthesizer

Example = dict[str, Tensor]
# Holds the neck and the face.
HEAD_GRID = NetworkGrid((76, 86, 86), 3.4)
LOCALIZER_GRID = NetworkGrid((64, 64, 64), encoding.LOCALIZER_SPACING_MM, (0, 0, 0))
AXIS_ROTATIONS = [
    matrix
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3))
    if np.linalg.det(matrix := np.eye(3)[list(order)] * signs) > 0 and np.trace(matrix) < 3
]
# From this fraction of the run on, a frozen copy of the lesion network labels the real strokes.
SELF_TRAINING_START = 0.65
# The healthy voxels with the highest loss are those that raise false alarms.
HARD_NEGATIVE_COUNT = 100


class Task(Protocol):
    GRAPHS: ClassVar[dict[str, Graph]]
    INITIAL_OUTPUT: ClassVar[float]
    fields: FieldGenerator

    def generate_example(self, progress: float, networks: Mapping[str, nn.Module]) -> Example: ...

    def draw_view(self, example: Example, crop_voxels: int | None) -> Example:
        """Cheaply derive a training input from an example, which may be used several times."""

    def compute_losses(self, batch: Example, networks: Mapping[str, nn.Module]) -> dict[str, Tensor]: ...


def _crop_randomly(
    example: Example, shape: tuple[int, ...], sizes: tuple[int, ...], fields: FieldGenerator
) -> Example:
    """Crop the tensors on a grid of `shape`. Origins are clipped, so that the edges are sampled too."""
    starts = (
        int(np.clip(fields.rng.integers(-4, total - size + 5), 0, total - size))
        for total, size in zip(shape, sizes, strict=True)
    )
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return {name: value[box] if value.shape[:3] == shape else value for name, value in example.items()}


def _compute_bce(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")


def _compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / (weight.sum() + 1)


def _compute_dice_loss(
    probability: Tensor, target: Tensor, weight: Tensor | float, smoothing: float
) -> Tensor:
    overlap, total = ((weight * term).sum((1, 2, 3)) for term in (probability * target, probability + target))
    return 1 - ((2 * overlap + smoothing) / (total + smoothing)).mean()


class _WholeHeadTask:
    """Whole heads as any scanner or pipeline gives them, for the two anatomy networks."""

    GRID: ClassVar[NetworkGrid]
    INITIAL_OUTPUT: ClassVar = 0.0

    def __init__(self, directory: Path, device: torch.device, seed: int) -> None:
        self.fields = FieldGenerator(self.GRID, device, seed)
        self.synthesizer = HeadSynthesizer(self.fields, load_priors(directory, device))
        self.subjects = [
            *load_subjects(directory, "anatomy", device),
            *load_subjects(directory, "shared", device),
        ]

    def _generate_scan(self, points_mm: Tensor) -> tuple[Head, Tensor, Example]:
        """Return a head, its scan with white matter near 1, and the scan's defects."""
        fields = self.fields
        subject = self.subjects[fields.rng.integers(len(self.subjects))]
        head = self.synthesizer.generate_head(subject, points_mm, int(fields.rng.choice([0, 0, 1, 1, 2])))
        image, defects = self._simulate_acquisition(head)
        mean_bias = _compute_weighted_mean(defects["log_bias"], head.intracranial).exp()
        gain = fields.draw_log_uniform(0.8, 1.3) / mean_bias
        return head, image * gain, defects | {"log_bias": defects["log_bias"] + gain.log()}

    def _simulate_acquisition(self, head: Head) -> tuple[Tensor, Example]:
        fields, chance = self.fields, self.fields.draw_bernoulli
        is_other_contrast = chance(0.18)
        if not is_other_contrast:
            image = augmentation.randomize_t1w_contrast(head.images[0], fields)
            image = image * (1 + fields.draw_uniform(0, 0.03) * fields.draw_symmetric_noise(6, 12))
        else:
            image = augmentation.simulate_ct(head, fields) if chance(0.12) else head.images[1 + chance(0.3)]
        image = augmentation.randomize_extracranial_tissue(image, head, fields)
        unusable = torch.zeros_like(image, dtype=torch.bool)
        is_stripped, motion = chance(0.35), 0.0
        if chance(0.1):
            signal_loss = augmentation.draw_signal_void(fields)
            image, unusable = image * (1 - signal_loss), signal_loss > 0.1
        if not is_stripped and chance(0.07):
            image, folded = augmentation.add_wraparound(image, fields)
            unusable |= fields.smooth(folded, 2) > 0.1
        if chance(0.2):
            motion = fields.draw_uniform(0.05, 1.3)
            image = augmentation.add_motion(image, fields, motion)
        log_bias = augmentation.draw_log_bias_field(fields)
        if not is_stripped and not is_other_contrast and chance(0.15):
            image, log_bias = augmentation.add_mp2rage_background(image, head, fields), 0.4 * log_bias
        image = augmentation.add_noise(image * log_bias.exp(), fields, 0.06).abs()
        image = augmentation.randomize_resolution(image, fields, 0.2).clamp(min=0)
        if is_stripped:
            image = image * augmentation.draw_strip_mask(head, fields)
            if chance(0.08):
                hindbrain = fields.smooth(head.hindbrain, 2) > 0.15
                image, unusable = image * ~hindbrain, unusable | hindbrain
        for _ in range(fields.rng.choice([0, 0, 1, 2])):
            cut = augmentation.draw_cut_mask(fields)
            image, unusable = image * ~cut, unusable | cut
        flags = fields.to_tensor([np.clip((motion - 0.45) / 0.4, 0, 1), is_other_contrast])
        return image, {"log_bias": log_bias, "unusable": unusable.float(), "flags": flags}


class LocalizerTask(_WholeHeadTask):
    GRAPHS: ClassVar = {"localizer": build_unet(1, 5, [(32, 1, 1), (48, 2, 1), (64, 2, 0)], 8)}
    GRID: ClassVar = HEAD_GRID

    def __init__(self, directory: Path, device: torch.device, seed: int) -> None:
        super().__init__(directory, device, seed)
        self.pose_fields = FieldGenerator(LOCALIZER_GRID, device, seed + 1)

    def generate_example(self, progress: float, networks: Mapping[str, nn.Module]) -> Example:
        points_mm = self.synthesizer.draw_template_points(0)
        head, image, _ = self._generate_scan(points_mm)
        return {"channels": torch.cat([image[None], head.intracranial[None], self.fields.points_mm])}

    def draw_view(self, example: Example, crop_voxels: int | None) -> Example:
        """Draw a pose. The view is never cropped, since coordinates need the whole head."""
        fields, channels = self.pose_fields, example["channels"]
        is_misoriented = fields.draw_bernoulli(0.12)
        linear = fields.draw_rotation([20, 10, 10])
        if is_misoriented:
            linear = (
                fields.draw_rotation([8, 5, 5]) @ AXIS_ROTATIONS[fields.rng.integers(len(AXIS_ROTATIONS))]
            )
        scales = fields.draw_uniform(0.93, 1.35) * np.exp(0.05 * fields.rng.standard_normal(3))
        scan_to_template = np.eye(4)
        scan_to_template[:3] = np.column_stack(
            [scales[:, None] * linear, fields.rng.normal((0, -17, -5), 16)]
        )
        posed = fields.sample_volume(
            channels, np.linalg.inv(HEAD_GRID.affine) @ scan_to_template, fields.points_mm
        )
        return {
            "inputs": encoding.encode_anatomy_inputs(posed[0] * fields.draw_log_uniform(0.13, 1.1), torch),
            "intracranial": posed[1],
            "coordinates": posed[2:].permute(1, 2, 3, 0) / encoding.COORDINATE_UNIT_MM,
            "misoriented": fields.to_tensor(is_misoriented).view(1, 1, 1),
        }

    def compute_losses(self, batch: Example, networks: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        intracranial, coordinates, misoriented = (
            batch["intracranial"],
            batch["coordinates"],
            batch["misoriented"],
        )
        outputs = networks["localizer"](batch["inputs"])
        coordinate_error = functional.smooth_l1_loss(
            outputs[..., :3], coordinates, reduction="none", beta=0.02
        )
        return {
            "intracranial": 3 * _compute_bce(outputs[..., LocalizerOutput.INTRACRANIAL], intracranial).mean(),
            "coordinates": _compute_weighted_mean(coordinate_error.sum(-1), intracranial * (1 - misoriented)),
            "orientation": 0.3
            * _compute_weighted_mean(
                _compute_bce(outputs[..., LocalizerOutput.MISORIENTED], misoriented), intracranial
            ),
        }


class TissueTask(_WholeHeadTask):
    GRAPHS: ClassVar = {"tissue": build_unet(1, 10, [(32, 1, 1), (48, 1, 1), (64, 2, 1), (64, 1, 0)], 12)}
    GRID: ClassVar = encoding.TISSUE_GRID

    def generate_example(self, progress: float, networks: Mapping[str, nn.Module]) -> Example:
        points_mm = self.synthesizer.draw_template_points(self.fields.draw_uniform(0.3, 3))
        head, image, defects = self._generate_scan(points_mm)
        parenchyma = head.intracranial * (head.images[0] > 0.4)
        fractions = torch.stack(
            [head.ventricles * head.intracranial, head.gm * parenchyma, head.wm * parenchyma]
        )
        fractions = fractions * (1 - head.lesion)
        csf = (head.intracranial - fractions.sum(0) - head.lesion).clamp(min=0)
        tissue = torch.stack([1 - head.intracranial, csf, *fractions, head.lesion * head.intracranial], -1)
        return defects | {"tissue": tissue, "inputs": encoding.encode_anatomy_inputs(image, torch)}

    def draw_view(self, example: Example, crop_voxels: int | None) -> Example:
        if crop_voxels:
            example = _crop_randomly(example, self.GRID.shape, (crop_voxels,) * 3, self.fields)
        if self.fields.draw_bernoulli(0.5):
            example = {name: value.flip(0) if value.ndim >= 3 else value for name, value in example.items()}
        return example

    def compute_losses(self, batch: Example, networks: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        outputs, tissue = networks["tissue"](batch["inputs"]), batch["tissue"]
        inside = 1 - tissue[..., Label.BACKGROUND]
        motion, other_contrast = batch["flags"].T[..., None, None, None]
        usable = 1 - batch["unusable"]
        log_probabilities = outputs[..., : len(Label)].log_softmax(-1)
        ventricles = log_probabilities[..., Label.VENTRICLE].exp()
        bias_error = (outputs[..., TissueOutput.LOG_BIAS] - batch["log_bias"]).abs()
        unusable_loss = _compute_bce(outputs[..., TissueOutput.UNUSABLE], batch["unusable"])
        flag_loss = _compute_bce(outputs[..., TissueOutput.MOTION], motion)
        flag_loss = flag_loss + _compute_bce(outputs[..., TissueOutput.OTHER_CONTRAST], other_contrast)
        return {
            "tissue": -3 * ((tissue * log_probabilities).sum(-1) * (0.2 + 0.8 * usable)).mean(),
            "ventricles": 0.5 * _compute_dice_loss(ventricles, tissue[..., Label.VENTRICLE], usable, 10),
            "bias": 4 * _compute_weighted_mean(bias_error, inside * usable * (1 - other_contrast)),
            "unusable": 3 * _compute_weighted_mean(unusable_loss, inside + 0.03),
            "flags": 0.4 * _compute_weighted_mean(flag_loss, inside * usable),
        }


class LesionTask:
    GRAPHS: ClassVar = {"lesion": build_unet(5, 2, [(24, 1, 1), (48, 2, 1), (64, 2, 2), (80, 2, 0)], 6)}
    # The log odds of a lesion voxel.
    INITIAL_OUTPUT: ClassVar = -4.5
    # The strokes' lesions are all on the left, so their right hemispheres show old brains without one.
    SOURCE_FREQUENCIES: ClassVar = {"shared": 0.28, "healthy": 0.36, "stroke": 0.33, "atlas": 0.03}

    def __init__(self, directory: Path, device: torch.device, seed: int) -> None:
        self.fields = fields = FieldGenerator(encoding.LESION_GRID, device, seed)
        priors = load_priors(directory, device)
        self.synthesizer = HeadSynthesizer(fields, priors)
        self.subjects = {
            source: load_subjects(directory, source, device) for source in self.SOURCE_FREQUENCIES
        }
        head, brain = self._sample_subject(priors.atlas, fields.points_mm)[:2]
        self.atlas_brain = head * brain
        self.teacher: nn.Module | None = None

    def _sample_subject(self, subject: Subject, points_mm: Tensor) -> Tensor:
        return self.fields.sample_volume(subject.stack_channels()[:3], subject.template_to_voxel, points_mm)

    def _draw_subject(self, source: str) -> Subject:
        return self.subjects[source][self.fields.rng.integers(len(self.subjects[source]))]

    def generate_example(self, progress: float, networks: Mapping[str, nn.Module]) -> Example:
        fields, chance = self.fields, self.fields.draw_bernoulli
        points_mm = self.synthesizer.draw_template_points(fields.draw_uniform(0.3, 1.6))
        if progress >= SELF_TRAINING_START and chance(0.2):
            self.teacher = self.teacher or deepcopy(networks["lesion"])
            return self._generate_model_labelled_example(points_mm, self.teacher)
        source = str(
            fields.rng.choice(list(self.SOURCE_FREQUENCIES), p=list(self.SOURCE_FREQUENCIES.values()))
        )
        lesion_count = int(fields.rng.choice([0, 1, 1, 1, 2, 2, 3, 4]))
        head = self.synthesizer.generate_head(
            self._draw_subject(source), points_mm, lesion_count, source == "stroke"
        )
        t1w = head.images[0]
        if chance(0.1):
            t1w = augmentation.add_motion(t1w, fields, fields.draw_uniform(0.05, 0.7))
        inside = fields.smooth(head.intracranial, 2) > fields.draw_uniform(
            0.25, 0.65
        ) + 0.08 * fields.draw_noise(6, 12)
        visible = inside * augmentation.draw_strip_mask(head, fields) if chance(0.25) else inside
        t1w = augmentation.perturb_normalized_t1w(t1w, fields) * visible
        if chance(0.15):
            # Preprocessing fills what the scan does not cover, and its mirror image, with the atlas.
            cut = augmentation.draw_cut_mask(fields)
            cut = cut | cut.flip(0)
            t1w, visible, head.lesion = (
                torch.where(cut, self.atlas_brain, t1w),
                visible & ~cut,
                head.lesion * ~cut,
            )
            head.wmh = head.wmh * ~cut
        is_multimodal = chance(0.4)
        flair, t2w = (
            self._simulate_contrast(image) * visible if is_multimodal and chance(probability) else 0 * image
            for image, probability in zip(head.images[1:], (0.8, 0.55), strict=True)
        )
        return {
            "inputs": encoding.encode_lesion_inputs(t1w, self.atlas_brain, flair, t2w, torch),
            "lesion": head.lesion,
            "weight": head.loss_weight,
            "wmh": head.wmh,
            # The real WMH of old subjects have no label.
            "wmh_weight": head.wmh if source == "stroke" else inside.float(),
        }

    def draw_view(self, example: Example, crop_voxels: int | None) -> Example:
        shape = encoding.LESION_GRID.shape
        return _crop_randomly(example, shape, (crop_voxels,) * 3, self.fields) if crop_voxels else example

    def _simulate_contrast(self, image: Tensor) -> Tensor:
        fields = self.fields
        image = image.clamp(min=0.01) ** fields.draw_uniform(0.7, 1.2) * fields.draw_uniform(0.9, 1.1)
        image = augmentation.add_noise(
            image * (0.5 * augmentation.draw_log_bias_field(fields)).clamp(-0.35, 0.35).exp(), fields, 0.1
        )
        image = augmentation.randomize_resolution(image, fields, 0.55)
        if fields.draw_bernoulli(0.3):
            image = image.roll(int(fields.rng.choice([-1, 1])), int(fields.rng.integers(3)))
        return image * ~augmentation.draw_cut_mask(fields) if fields.draw_bernoulli(0.15) else image

    def _generate_model_labelled_example(self, points_mm: Tensor, teacher: nn.Module) -> Example:
        """A real stroke, labelled by the teacher on the clean scan and shown to the student augmented."""
        fields = self.fields
        points_mm = points_mm + fields.draw_displacement(12, fields.draw_uniform(0, 1.5))
        image, intracranial, ventricles = self._sample_subject(self._draw_subject("stroke"), points_mm)
        image, zeros = image * intracranial, torch.zeros_like(image)
        with torch.no_grad():
            inputs = encoding.encode_lesion_inputs(image, self.atlas_brain, zeros, zeros, torch)
            probability = teacher(inputs[None])[0, ..., LesionOutput.LESION].sigmoid()
        is_left = points_mm[0] < 2
        lesion = (fields.smooth(probability, 1.5) > 0.35) & is_left & (ventricles < 0.5)
        is_uncertain = is_left & ~lesion & (probability > 0.03)
        t1w = augmentation.perturb_normalized_t1w(image, fields) * (intracranial > 0.5)
        return {
            "inputs": encoding.encode_lesion_inputs(t1w, self.atlas_brain, zeros, zeros, torch),
            "lesion": lesion.float(),
            "weight": 1 - 0.9 * is_uncertain.float(),
            "wmh": zeros,
            "wmh_weight": zeros,
        }

    def compute_losses(self, batch: Example, networks: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        outputs = networks["lesion"](batch["inputs"])
        logits, wmh_logits = outputs[..., LesionOutput.LESION], outputs[..., LesionOutput.WMH]
        lesion, weight = batch["lesion"], batch["weight"]
        errors = _compute_bce(logits, lesion)
        is_far = apply_ramp(self.fields.smooth(lesion, 4), 0.002, 0) * (weight > 0.2)
        hard_negatives = (
            functional.max_pool3d((errors * is_far)[:, None], 2).flatten(1).topk(HARD_NEGATIVE_COUNT // 8)
        )
        wmh_weight = batch["wmh_weight"]
        return {
            "lesion": 40 * (weight * errors).mean(),
            "dice": _compute_dice_loss(logits.sigmoid(), lesion, weight, 300),
            "hard": 0.06 * hard_negatives.values.mean(),
            "wmh": 20 * ((wmh_weight + lesion) * _compute_bce(wmh_logits, batch["wmh"])).mean(),
        }


TASKS: dict[str, Callable[[Path, torch.device, int], Task]] = {
    "localizer": LocalizerTask,
    "tissue": TissueTask,
    "lesion": LesionTask,
}
