"""The anatomy networks and the preprocessing, on a labelled head that they have not seen."""

from dataclasses import dataclass

import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from scipy import ndimage

import nsaad_bids
from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.networks.encoding import Label
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.pipeline import preprocess_scan
from nsaad_bids.preprocessing.scan import classify_tissues
from nsaad_bids.registration.engines import DeformableConfig
from training.prepare import DLMUSE_HINDBRAIN, DLMUSE_VENTRICLES, DLMUSE_WM


def align(scan):
    return preprocess_scan(scan, load_builtin_atlas(), "fast", DeformableConfig())


def compute_dice(actual, expected):
    return compute_segmentation_metrics(actual, expected).dice


@dataclass
class Head:
    scan: Volume
    labels: np.ndarray

    def __post_init__(self):
        self.aligned = align(self.scan)
        self.points_mm = self.aligned.affine.inverse(self.scan.grid.get_points_mm())
        self.intracranial = ndimage.binary_fill_holes(self.labels > 0)

    def compute_distance_mm(self, *center_mm):
        return np.linalg.norm(self.points_mm - center_mm, axis=-1)

    def detect(self, data):
        return nsaad_bids.detect(to_nifti(self.scan.with_data(data.astype(np.float32))))


@pytest.fixture(scope="module")
def labelled_head(real_data):
    path = min(real_data.glob("ixi-test/sub-*/anat/*_T1w.nii.gz"))
    labels = next(real_data.glob(f"ixi-test/derivatives/labels/{path.parts[-3]}/anat/*.nii.gz"))
    return Head(read_image(path).volume, read_image(labels).volume.data)


def test_segmentation_agrees_with_dlmuse(labelled_head):
    head, tissues = labelled_head, classify_tissues(labelled_head.aligned)
    assert compute_dice(head.aligned.intracranial_mask, head.scan.with_data(head.intracranial)) >= 0.97
    for label, dlmuse_labels, min_dice in (
        (Label.VENTRICLE, DLMUSE_VENTRICLES, 0.85),
        (Label.WM, DLMUSE_WM, 0.8),
    ):
        expected = head.scan.with_data(np.isin(head.labels, dlmuse_labels))
        assert compute_dice(tissues.with_data(tissues.data == label), expected) >= min_dice


def test_surface_coil_shading_and_bright_scalp_are_removed(labelled_head):
    head = labelled_head
    shading = 1 + 2.2 * np.exp(-head.compute_distance_mm(90, -30, 10) / 50)
    scalp_gain = np.where(ndimage.binary_dilation(head.intracranial, iterations=2), 1, 3)
    shaded = align(head.scan.with_data((head.scan.data * shading * scalp_gain).astype(np.float32)))
    wm = np.isin(head.labels, DLMUSE_WM)
    ratio = (
        resample(shaded.native, head.scan.grid).data[wm]
        / resample(head.aligned.native, head.scan.grid).data[wm]
    )
    assert shading[wm].std() / shading[wm].mean() > 0.15
    assert np.nanpercentile(np.abs(ratio - 1), 95) < 0.1


def test_registration_follows_a_small_rotated_head(labelled_head):
    head, motion = labelled_head, from_matvec(0.87 * euler2mat(0.25, -0.2, 0.4), [30, -40, 20])
    moved = align(Volume(head.scan.data, motion @ head.scan.affine))
    points_mm = head.scan.grid.to_world(np.argwhere(head.intracranial)[::100])
    actual = moved.template_to_scan.inverse(points_mm @ motion[:3, :3].T + motion[:3, 3])
    assert (
        np.linalg.norm(actual - head.aligned.template_to_scan.inverse(points_mm), axis=1).mean()
        < head.scan.grid.spacing_mm[0]
    )


@pytest.mark.parametrize("reorder", [lambda data: data[:, ::-1], lambda data: data.swapaxes(1, 2)])
def test_wrong_axes_are_refused(labelled_head, reorder):
    with pytest.raises(ScanRefused, match="orientation"):
        labelled_head.detect(reorder(labelled_head.scan.data))


def test_signal_void_leaves_the_coverage_mask_and_is_no_lesion(labelled_head):
    distance_mm = labelled_head.compute_distance_mm(-66, -45, 38)
    result = labelled_head.detect(labelled_head.scan.data * np.clip((distance_mm - 20) / 18, 0, 1))
    assert result.findings == () and result.quality.coverage < 1
    assert (
        np.asarray(result.coverage_mask.dataobj)[labelled_head.intracranial & (distance_mm < 25)].mean()
        < 0.05
    )


def test_missing_hindbrain_lowers_the_coverage(labelled_head):
    kept = labelled_head.intracranial & ~ndimage.binary_dilation(
        np.isin(labelled_head.labels, DLMUSE_HINDBRAIN)
    )
    result = labelled_head.detect(labelled_head.scan.data * kept)
    assert result.findings == () and result.quality.coverage < 0.92


@pytest.mark.parametrize(
    ("kind", "side"), [("hemisphere", "right"), ("frontal poles", "both"), ("zeroed", "left")]
)
def test_very_large_or_zeroed_lesion_is_segmented(labelled_head, kind, side):
    head, (x, y, _) = labelled_head, np.moveaxis(labelled_head.points_mm, -1, 0)
    regions = {
        "hemisphere": x > 3,
        "frontal poles": y > 28,
        "zeroed": head.compute_distance_mm(-42, -10, 18) < 28,
    }
    lesion = regions[kind] & (head.labels > 1) & ~np.isin(head.labels, DLMUSE_HINDBRAIN)
    csf = np.percentile(head.scan.data[np.isin(head.labels, DLMUSE_VENTRICLES)], 25) * (kind != "zeroed")
    result = head.detect(np.where(lesion, csf, head.scan.data))
    assert result.findings[0].side == side
    assert compute_dice(read_image(result.mask).volume, head.scan.with_data(lesion)) >= 0.75
