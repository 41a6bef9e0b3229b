"""The mid-sagittal plane, which maximizes the symmetry of the edge map (Ruppert et al. 2011)."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from nsaad_bids.imaging.filters import downsample_volume
from nsaad_bids.imaging.transforms import Transform, resample_mask, sample_voxels
from nsaad_bids.imaging.volume import Volume, build_translation
from nsaad_bids.methods.published.intensity import compute_gradient_magnitude

# The top of Ruppert's range, since that fraction includes the background and this one does not.
EDGE_FRACTION = 0.08
# The voxel size in mm, the number of steps in each direction, and the step sizes in degrees and mm.
SEARCH_LEVELS = ((4.0, 5, (2.0,)), (2.0, 2, (1.0,)), (1.0, 1, (0.5, 0.25, 0.125)))
# A larger sample is slower, and changes the plane by less than the smallest step.
MAX_EDGE_VOXELS = 40_000


@dataclass(frozen=True, eq=False)
class Plane:
    point_mm: np.ndarray
    normal: np.ndarray
    """Of unit length, toward the subject's right."""

    @property
    def reflection(self) -> np.ndarray:
        """The 4 x 4 matrix that maps a point to its mirror image."""
        flip = np.eye(4)
        flip[:3, :3] -= 2 * np.outer(self.normal, self.normal)
        return build_translation(self.point_mm) @ flip @ build_translation(-self.point_mm)

    def perturb(self, roll_degrees: float, yaw_degrees: float, shift_mm: float) -> Plane:
        in_plane_axes = np.linalg.svd(self.normal[None])[2][1:]
        normal = self.normal + np.tan(np.radians([roll_degrees, yaw_degrees])) @ in_plane_axes
        return Plane(self.point_mm + shift_mm * self.normal, normal / np.linalg.norm(normal))


def get_template_plane(template_to_scan: Transform, center_template_mm: np.ndarray) -> Plane:
    """Return the template's midline plane under the affine part of a registration."""
    normal = np.linalg.inv(template_to_scan.affine)[0, :3]
    return Plane(Transform(template_to_scan.affine)(center_template_mm), normal / np.linalg.norm(normal))


def find_midsagittal_plane(scan: Volume, brain: Volume, initial_plane: Plane) -> Plane:
    """Search from `initial_plane`, coarse to fine, on the edges inside the mask `brain`."""
    plane = initial_plane
    for spacing_mm, step_count, steps in SEARCH_LEVELS:
        edges, voxels = _extract_edges(downsample_volume(scan, spacing_mm), brain)
        sample = voxels[:, :: voxels.shape[1] // MAX_EDGE_VOXELS + 1]
        for step in steps:
            plane = _run_hill_climbing(edges, sample, plane, step * np.arange(-step_count, step_count + 1))
    return plane


def _run_hill_climbing(edges: Volume, voxels: np.ndarray, plane: Plane, offsets: np.ndarray) -> Plane:
    """Move to the best neighbor until none is better. A lesion can mislead a coarser level."""
    best_score = _compute_symmetry(edges, voxels, plane)
    while True:
        planes = [plane.perturb(*offset) for offset in product(offsets, repeat=3)]
        scores = [_compute_symmetry(edges, voxels, neighbor) for neighbor in planes]
        if max(scores) <= best_score:
            return plane
        best_score, plane = max(scores), planes[int(np.argmax(scores))]


def _extract_edges(scan: Volume, brain: Volume) -> tuple[Volume, np.ndarray]:
    """Return the binary edge map, and its brain voxels in homogeneous coordinates, shape (4, n)."""
    brain_mask = resample_mask(brain, scan.grid).data
    magnitude = compute_gradient_magnitude(scan)
    edges = magnitude >= np.quantile(magnitude[brain_mask], 1 - EDGE_FRACTION)
    voxels = np.array(np.nonzero(edges & brain_mask), np.float32)
    return scan.with_data(edges.astype(np.float32)), np.vstack([voxels, np.ones_like(voxels[0])])


def _compute_symmetry(edges: Volume, voxels: np.ndarray, plane: Plane) -> float:
    """Return the fraction of edge voxels whose mirror image is an edge."""
    reflection = np.linalg.inv(edges.affine) @ plane.reflection @ edges.affine
    return float(sample_voxels(edges.data, reflection[:3].astype(np.float32) @ voxels).mean())
