"""Run a model's method on one image, or apply a manual mask, and return NIfTI images on the input grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import nibabel as nb
import numpy as np
from scipy import ndimage

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.nifti import MNI152, ImageSource, SourceImage, read_image, to_nifti
from nsaad_bids.imaging.transforms import Transform, resample, resample_mask
from nsaad_bids.imaging.volume import Box, Grid, Volume, get_bounding_box
from nsaad_bids.methods.notebook import NotebookMixin
from nsaad_bids.methods.registry import load_method
from nsaad_bids.methods.results import Detection, Finding, compute_finding_properties
from nsaad_bids.model.model import Model
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.pipeline import align_scan, warp_scan
from nsaad_bids.preprocessing.quality import Quality
from nsaad_bids.preprocessing.scan import AlignedScan, compute_coverage_mask, warp_structures
from nsaad_bids.preprocessing.spaces import correct_atlas_offset, get_template_to_atlas, warp_mask_to_template
lazy from nsaad_bids.preprocessing.contrasts import add_contrasts

# An image with more distinct values is a scan or a probability map, not a manual mask.
MAX_MASK_LABELS = 32
# The uint8 value of WM, so that 1.5 times WM is representable.
WM_UINT8_VALUE = 170
# The same for FLAIR and T2w, in which CSF or edema can be 4 times as bright as WM.
CONTRAST_WM_UINT8_VALUE = 64


# The smallest components of a fragmented manual mask share the last label.
MAX_FINDINGS = 100


@dataclass(frozen=True, eq=False, repr=False)
class DetectionResult(NotebookMixin):
    """The result for one scan.

    Attributes
    ----------
    findings : tuple of Finding
        By descending score.
    volume_ml : float
        The total volume of the findings.
    score, p_value : float or None
        The scan's maximum score, and its conformal p-value if the method is calibrated.
    quality : Quality
    mask, labels, evidence, parts, pairs : nibabel.Nifti1Image
        On the input grid: the binary lesion mask (uint8), the findings' labels (uint16), the anomaly map
        (float32), the brain structures (uint8) and the supervoxel pairs (uint16; None without supervoxels).
    template_mask, template_brain : nibabel.Nifti1Image
        On the template's 1 mm grid: the lesion mask and the corrected brain, both uint8.
    intracranial_mask, coverage_mask, tissue : nibabel.Nifti1Image
        On the input grid, uint8: the intracranial cavity, its examined part, and the `TISSUE_NAMES` labels.
    template_coverage_mask : nibabel.Nifti1Image
        The examined part of the brain on the template's grid.
    contrasts, p_value_contrasts : tuple of str
        The suffixes of the images that drew the mask, and of those that the p-value rests on.
    registered_contrasts : dict of nibabel.Nifti1Image
        By suffix, on the input grid: uint8, and zero outside the intracranial cavity.
    """

    image: SourceImage
    model: Model
    detection: Detection
    manual_mask: Volume | None = None
    """The user's mask on the input grid, if it replaced the detection."""

    def __repr__(self) -> str:
        summary = f"{len(self.findings)} findings, {self.volume_ml:.1f} ml, p_value={self.p_value}"
        warnings = f", warnings={self.quality.warnings}" if self.quality.warnings else ""
        return f"DetectionResult({summary}{warnings})"

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.detection.findings

    @property
    def volume_ml(self) -> float:
        return self.detection.volume_ml

    @property
    def score(self) -> float | None:
        return self.detection.score

    @property
    def p_value(self) -> float | None:
        return self.detection.p_value

    @property
    def quality(self) -> Quality:
        return self.detection.preprocessed.quality

    @property
    def mask(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.manual_mask or self.detection.mask)

    @property
    def labels(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.detection.labels)

    @property
    def evidence(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.detection.anomaly_map)

    @property
    def parts(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.detection.structures)

    @property
    def pairs(self) -> nb.Nifti1Image | None:
        return self._to_optional_image(self.detection.pair_labels)

    def _to_optional_image(self, volume: Volume | None) -> nb.Nifti1Image | None:
        return None if volume is None else self.image.to_source_grid(volume)

    @property
    def intracranial_mask(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.detection.preprocessed.intracranial_mask)

    @property
    def coverage_mask(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(compute_coverage_mask(self.detection.preprocessed))

    @property
    def tissue(self) -> nb.Nifti1Image:
        return self.image.to_source_grid(self.detection.tissue_labels)

    @property
    def contrasts(self) -> tuple[str, ...]:
        return ("T1w", "FLAIR") if "FLAIR" in self.detection.preprocessed.contrasts else ("T1w",)

    @property
    def p_value_contrasts(self) -> tuple[str, ...]:
        return () if self.p_value is None else ("T1w",)

    @cached_property
    def registered_contrasts(self) -> dict[str, nb.Nifti1Image]:
        return {
            suffix: self.image.to_source_grid(image.with_data(_quantize(image.data, CONTRAST_WM_UINT8_VALUE)))
            for suffix, image in self.detection.preprocessed.contrasts.items()
        }

    @cached_property
    def template_to_scan(self) -> Transform:
        """The transform of every template-space output."""
        return correct_atlas_offset(self.detection.preprocessed.template_to_scan, self.model.atlas)

    @property
    def template_mask(self) -> nb.Nifti1Image:
        return to_nifti(self.template_mask_volume, MNI152)

    @cached_property
    def template_mask_volume(self) -> Volume:
        return warp_mask_to_template(self.detection.mask, self.model.atlas.output_grid, self.template_to_scan)

    @property
    def template_coverage_mask(self) -> nb.Nifti1Image:
        return to_nifti(self.template_coverage_volume, MNI152)

    @cached_property
    def template_unexamined_volume(self) -> Volume:
        unexamined = self.detection.preprocessed.unexamined
        return warp_mask_to_template(unexamined, self.model.atlas.output_grid, self.template_to_scan)

    @cached_property
    def template_coverage_volume(self) -> Volume:
        grid, (box, brain) = self.model.atlas.output_grid, _get_output_brain_mask(self.model.atlas)
        covered = np.zeros(grid.shape, bool)
        covered[box] = brain
        covered &= ~self.template_unexamined_volume.data
        return Volume(covered, grid.affine)

    @property
    def template_brain(self) -> nb.Nifti1Image:
        """The corrected scan on the template's grid. It is zero outside the brain, so it has no face."""
        grid, scan = self.model.atlas.output_grid, self.detection.preprocessed
        box, brain = _get_output_brain_mask(self.model.atlas)
        stripped = scan.native.with_data(scan.native.data * scan.intracranial_mask.data)
        data = np.zeros(grid.shape, np.uint8)
        data[box] = (
            _quantize(resample(stripped, grid.crop(box), self.template_to_scan).data, WM_UINT8_VALUE) * brain
        )
        return to_nifti(Volume(data, grid.affine), MNI152)


def _quantize(image: np.ndarray, wm_value: int) -> np.ndarray:
    scaled = image * np.float32(wm_value)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


@lru_cache(maxsize=1)
def _get_output_brain_mask(atlas: Atlas) -> tuple[Box, np.ndarray]:
    brain = atlas.to_volume(atlas.brain).crop(get_bounding_box(atlas.brain, 1))
    box = atlas.output_grid.get_enclosing_box(brain.grid.get_corners_mm())
    return box, resample_mask(brain, atlas.output_grid.crop(box), get_template_to_atlas(atlas)).data


def detect_lesions(
    image: SourceImage,
    model: Model,
    mask: ImageSource | None = None,
    contrasts: Mapping[str, ImageSource] | None = None,
) -> DetectionResult:
    """Detect lesions, or use the manual `mask` instead if it is given. Raises `ScanRefused`.

    `contrasts` holds the subject's FLAIR and T2w by suffix. The default method registers both, and refines
    the mask with the FLAIR.
    """
    manual_mask = None if mask is None else _read_manual_mask(mask, image.volume.grid)
    scan = align_scan(image.volume, model.atlas, model.config.engine, manual_mask)
    if contrasts and model.detector:
        scan = add_contrasts(scan, contrasts)
    if manual_mask is None:
        return DetectionResult(image, model, load_method(model.config.method).detect(scan, model))
    return DetectionResult(image, model, build_detection_from_mask(scan, manual_mask, model), manual_mask)


def _read_manual_mask(source: ImageSource, grid: Grid) -> Volume:
    try:
        mask = read_image(source).volume
    except ScanRefused as error:
        raise ScanRefused(f"the edited mask cannot be used: {error}") from error
    if not mask.grid.matches(grid):
        raise ScanRefused("the edited mask is not on the scan's grid; draw it on the input scan itself")
    is_lesion = mask.data > 0
    if (value_count := len(np.unique(mask.data[is_lesion]))) > MAX_MASK_LABELS:
        raise ScanRefused(
            f"the edited mask holds grey levels, not labels: it has {value_count} distinct positive values, "
            f"over the limit of {MAX_MASK_LABELS}. Save it as zeros and ones."
        )
    return Volume(is_lesion, grid.affine)


def label_components(mask: Volume) -> Volume:
    """Return uint16 labels of the 26-connected components, by descending size, up to `MAX_FINDINGS`."""
    components, component_count = ndimage.label(mask.data, np.ones((3, 3, 3)))
    label_lookup = np.zeros(component_count + 1, np.uint16)
    largest_first = np.argsort(-np.bincount(components[components > 0])[1:], kind="stable")
    label_lookup[largest_first + 1] = np.minimum(np.arange(1, component_count + 1), MAX_FINDINGS)
    return mask.with_data(label_lookup[components])


def build_detection_from_mask(scan: AlignedScan, mask: Volume, model: Model) -> Detection:
    """Register the scan with cost-function masking, and return each 26-connected component as a finding."""
    cropped_mask = resample(mask.with_data(mask.data > 0), scan.uncorrected.grid, nearest=True)
    preprocessed = warp_scan(scan, model.atlas, model.config.engine, model.deformation, cropped_mask)
    labels = label_components(cropped_mask)
    scores = [None] * int(labels.data.max())
    return Detection(
        preprocessed=preprocessed,
        findings=compute_finding_properties(labels, scores, scores, preprocessed, model.atlas),
        candidates=(),
        cluster_labels=labels,
        anomaly_map=cropped_mask.with_data(cropped_mask.data.astype(np.float32)),
        structures=warp_structures(preprocessed, model.atlas),
        pair_labels=None,
        pairs=(),
        score=None,
        p_value=None,
    )
