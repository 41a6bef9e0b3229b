"""The prepared subjects, held on the training device."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from training.labels import HINDBRAIN_OFFSET, QUANTIZATION_STEPS, Label


@dataclass(frozen=True, eq=False)
class Subject:
    image: Tensor
    labels: Tensor
    template_to_voxel: np.ndarray

    def stack_channels(self) -> Tensor:
        """Return the image and the intracranial, ventricle, GM, WM and hindbrain masks, as floats."""
        tissue = self.labels % HINDBRAIN_OFFSET
        masks = [tissue > 0, *(tissue == int(label) for label in (Label.VENTRICLE, Label.GM, Label.WM))]
        return torch.stack([self.image / QUANTIZATION_STEPS, *masks, self.labels >= HINDBRAIN_OFFSET])


def load_subjects(directory: Path, prefix: str, device: torch.device) -> list[Subject]:
    subjects = []
    for path in sorted(directory.glob(f"{prefix}*.npz")):
        with np.load(path) as arrays:
            image, labels = (torch.from_numpy(arrays[name]).to(device) for name in ("image", "labels"))
            subjects.append(Subject(image, labels, arrays["template_to_voxel"]))
    if not subjects:
        raise FileNotFoundError(f"{directory} holds no {prefix}*.npz: run python -m training.prepare")
    return subjects


@dataclass(frozen=True, eq=False)
class Priors:
    """What the atlas says about where lesions can lie."""

    atlas: Subject
    compartments: Tensor
    """Shape (3, x, y, z), on the atlas's grid: right cerebrum, left cerebrum and hindbrain, to the skull."""
    sites_mm: dict[str, np.ndarray]
    """Template points of shape (n, 3), by the kind of site."""


def load_priors(directory: Path, device: torch.device) -> Priors:
    atlas = load_subjects(directory, "atlas", device)[0]
    structures = np.load(directory / "compartments.npy")
    voxels = np.argwhere(atlas.labels.cpu().numpy() == Label.GM)
    voxel_to_template = np.linalg.inv(atlas.template_to_voxel)
    points = voxels @ voxel_to_template[:3, :3].T + voxel_to_template[:3, 3]
    x, y, z = np.abs(points[:, 0]), points[:, 1], points[:, 2]
    is_cerebral = structures[tuple(voxels.T)] <= 2
    is_white = atlas.image.cpu().numpy()[tuple(voxels.T)] > 0.8 * QUANTIZATION_STEPS
    sites = {
        "anywhere": np.ones(len(points), bool),
        "cerebral": is_cerebral,
        "mca": is_cerebral & (x > 36) & (np.abs(y + 18) < 50) & (z > -15) & (z < 50),
        "deep": (x > 8) & (x < 34) & (np.abs(y + 8) < 32) & (z > -6) & (z < 36),
        "white": is_white,
        "brainstem": structures[tuple(voxels.T)] == 5,
        "midline": x < 5,
    }
    compartments = np.stack([structures == 1, structures == 2, structures > 2])
    return Priors(
        atlas,
        torch.from_numpy(compartments).float().to(device),
        {name: points[selected] for name, selected in sites.items()},
    )
