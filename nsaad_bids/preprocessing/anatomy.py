"""Segment a scan's own anatomy before any registration, with two U-Nets trained on synthetic heads.

The localizer regresses the template coordinates of each 4 mm voxel, from which an affine follows. The tissue
network then labels the scan at 2 mm in that affine's frame, and estimates its bias field and its defects.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nsaad_bids.imaging.filters import (
    apply_gaussian_filter,
    apply_masked_gaussian,
    dilate_mask,
    downsample_volume,
    erode_mask,
)
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.networks import encoding
from nsaad_bids.networks.encoding import Label, LocalizerOutput, NetworkGrid, TissueOutput
from nsaad_bids.networks.inference import load_pretrained_network
from nsaad_bids.preprocessing import quality

# The localizer's field of view along each axis: at least that of its training, at most head and shoulders.
LOCALIZER_EXTENT_VOXELS = (64, 112)
# The localizer's second view: the mean scale and intensity of its training.
UPRIGHT_GRID, TYPICAL_WM_INTENSITY = NetworkGrid((64, 64, 64), 4.5, (0.0, -17.0, -5.0)), 0.5
# Iteratively reweighted least squares for the affine. A residual of this length has half the weight.
FIT_ITERATIONS, FIT_RESIDUAL_SCALE_MM = 5, 3.0
# This percentile of the intracranial voxels is close to the white-matter intensity.
WM_PERCENTILE = 80
# The network's bias field is sampled at every third voxel, smoothed, and continued outward.
BIAS_STRIDE, BIAS_SIGMA_MM, BIAS_EXTRAPOLATION_SIGMA_MM = 3, 12.0, 30.0
# The network's field is too coarse for mild shading, which the later fit to the atlas removes alone. It is
# faded in between these standard deviations of its logarithm.
BIAS_FADE_IN_STDS = (0.09, 0.15)
# The same for its left-right component, which would otherwise pass for a lesion's asymmetry.
LATERAL_BIAS_FADE_IN_STDS = (0.06, 0.08)
# Smaller components of the unusable and lesion labels are noise at this resolution.
MIN_COMPONENT_ML = 3.0
# Beside a signal void, the scalp has under this fraction of its intensity elsewhere.
MAX_VOID_SCALP_RATIO = 0.6
# The signal recovers gradually around a void.
VOID_MARGIN_VOXELS = 6
# Zeros with a darker border than this, relative to WM, are a void and not a cut.
MAX_VOID_BORDER_INTENSITY = 0.4


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Arrays are on `grid`, whose world space is the scan's."""

    template_to_scan: Transform
    """The localizer's affine."""
    grid: Grid
    image: np.ndarray
    """The scan divided by its bias field, with white matter near 1."""
    intracranial: np.ndarray
    """The probability of the intracranial cavity."""
    probabilities: np.ndarray
    """Shape (label_count, x, y, z), indexed by `Label`."""
    labels: np.ndarray
    lesion: np.ndarray
    """Gross lesions, for cost-function masking. The detector draws its own."""
    unusable: np.ndarray
    """Intracranial voxels that are outside the field of view, blanked, in a signal void or folded over."""
    bias: Volume
    """The factor by which the scan exceeds `image`, on a coarser grid."""
    is_stripped: bool
    other_contrast_probability: float

    def to_volume(self, data: np.ndarray) -> Volume:
        return Volume(data, self.grid.affine)


def place_grid(grid: NetworkGrid, template_to_scan: Transform) -> Grid:
    """Return a network's template-space grid in the scan's world space, under an affine."""
    return Grid(grid.shape, template_to_scan.affine @ grid.affine)


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def remove_small_components(mask: np.ndarray, min_voxel_count: float) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return mask & (np.bincount(components.ravel()) >= min_voxel_count)[components]


def _keep_largest_component(mask: np.ndarray) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return mask & (components == np.bincount(components[mask], minlength=1).argmax())


def _build_localizer_grid(scan: Volume, stride: int) -> Grid:
    """An axis-aligned grid around the field of view or, if that is too large, around its signal."""
    corners_mm = scan.grid.get_corners_mm()
    extent_voxels = np.ptp(corners_mm, axis=0) / encoding.LOCALIZER_SPACING_MM
    shape = (stride * np.ceil(extent_voxels / stride)).clip(*LOCALIZER_EXTENT_VOXELS).astype(int)
    centroid_mm = scan.grid.to_world(np.array(ndimage.center_of_mass(scan.data)))
    center_mm = np.where(extent_voxels > shape, centroid_mm, corners_mm.mean(axis=0))
    scaling = np.diag([*[encoding.LOCALIZER_SPACING_MM] * 3, 1])
    return Grid(
        tuple(shape.tolist()), build_translation(center_mm) @ scaling @ build_translation(-(shape - 1) / 2)
    )


def _fit_affine(source_mm: np.ndarray, target_mm: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the robust least-squares affine between points of shape (n, 3), and its median residual."""
    center_mm = source_mm.mean(axis=0)
    design, weights = (
        np.column_stack([source_mm - center_mm, np.ones(len(source_mm))]),
        np.ones(len(source_mm)),
    )
    for _ in range(FIT_ITERATIONS):
        weighted = design.T * weights
        coefficients = np.linalg.lstsq(weighted @ design, weighted @ target_mm)[0]
        residuals_mm = np.linalg.norm(design @ coefficients - target_mm, axis=1)
        weights = 1 / (1 + (residuals_mm / FIT_RESIDUAL_SCALE_MM) ** 2)
    affine = np.vstack([coefficients.T, [0, 0, 0, 1]]) @ build_translation(-center_mm)
    return affine, float(np.median(residuals_mm))


def localize_brain(scan: Volume) -> tuple[Transform, float]:
    """Return the affine from the template to a sanitized scan, and the scan's approximate WM intensity.

    Raises `ScanRefused` if there is no brain, or if the header's orientation is wrong.
    """
    network = load_pretrained_network("localizer")
    coarse = downsample_volume(scan, encoding.LOCALIZER_SPACING_MM)
    grid = _build_localizer_grid(coarse, network.stride)
    scan_to_template, wm_intensity, misorientation, _ = _run_localizer(coarse, grid, 1.0)
    quality.validate_orientation(misorientation)
    # The network is most accurate on an upright head of typical size and brightness, so it runs again on one.
    upright = place_grid(UPRIGHT_GRID, Transform(np.linalg.pinv(scan_to_template)))
    scan_to_template, wm_intensity, _, residual_mm = _run_localizer(
        coarse, upright, TYPICAL_WM_INTENSITY / wm_intensity
    )
    quality.validate_localization(scan_to_template, residual_mm)
    return Transform(np.linalg.inv(scan_to_template)), wm_intensity


def _run_localizer(scan: Volume, grid: Grid, gain: float) -> tuple[np.ndarray, float, float, float]:
    """Return the affine to the template, the WM intensity, the misorientation probability and residual."""
    image = resample(scan, grid).data
    outputs = load_pretrained_network("localizer").predict(
        encoding.encode_anatomy_inputs(image * np.float32(gain))
    )
    intracranial = _keep_largest_component(outputs[..., LocalizerOutput.INTRACRANIAL] > 0) & (image > 0)
    quality.validate_brain_volume(np.count_nonzero(intracranial) * grid.voxel_ml)
    predictions = outputs[intracranial]
    scan_to_template, residual_mm = _fit_affine(
        grid.to_world(np.argwhere(intracranial)), predictions[:, :3] * encoding.COORDINATE_UNIT_MM
    )
    misorientation = float(compute_sigmoid(predictions[:, LocalizerOutput.MISORIENTED]).mean())
    return (
        scan_to_template,
        float(np.percentile(image[intracranial], WM_PERCENTILE)),
        misorientation,
        residual_mm,
    )


def _smooth_bias_field(log_bias: Volume, weight: np.ndarray) -> Volume:
    step = np.s_[::BIAS_STRIDE, ::BIAS_STRIDE, ::BIAS_STRIDE]
    # Padded, so that the field also covers the corners of the scan's box around a tilted head.
    margin = 12
    values, weight = np.pad(log_bias.data[step], margin), np.pad(weight[step], margin)
    spacing_mm = BIAS_STRIDE * encoding.TISSUE_GRID.spacing_mm
    mean = np.average(values, weights=weight + 1e-9)
    extrapolated = (
        apply_masked_gaussian(values - mean, weight, BIAS_EXTRAPOLATION_SIGMA_MM / spacing_mm) + mean
    )
    field = apply_masked_gaussian(
        np.where(weight, values, extrapolated), weight + 0.02, BIAS_SIGMA_MM / spacing_mm
    )
    strength = np.interp(
        np.sqrt(np.average((field - mean) ** 2, weights=weight + 1e-9)), BIAS_FADE_IN_STDS, (0, 1)
    )
    lateral_std = np.sqrt(np.average((field - flip_left_right(field)) ** 2, weights=weight + 1e-9)) / 2
    strength = max(strength, np.interp(lateral_std, LATERAL_BIAS_FADE_IN_STDS, (0, 1)))
    field = (mean + strength * (field - mean)).astype(np.float32)
    affine = log_bias.affine @ np.diag([*[BIAS_STRIDE] * 3, 1]) @ build_translation((-margin,) * 3)
    return Volume(np.exp(field), affine)


def _is_stripped(image: np.ndarray, intracranial: np.ndarray) -> bool:
    """Whether the shell where the scalp would be is empty, in an image with white matter near 1."""
    coarse = intracranial[::2, ::2, ::2]
    shell = dilate_mask(coarse, 4) & ~dilate_mask(coarse, 2)
    return bool(shell.any() and np.percentile(image[::2, ::2, ::2][shell], 80) < 0.05)


def _select_signal_voids(image: np.ndarray, predicted: np.ndarray, exterior: np.ndarray) -> np.ndarray:
    """Return the components of `predicted` beside which the scalp is dark too, unlike beside a cavity."""
    components, _ = ndimage.label(predicted)
    scalp = dilate_mask(~exterior, 7) & exterior
    voids = np.zeros_like(predicted)
    for label in np.unique(components[predicted]):
        component = components == label
        nearby = image[scalp & dilate_mask(component, 6)]
        if nearby.size and np.percentile(nearby, 80) < MAX_VOID_SCALP_RATIO * np.percentile(image[scalp], 80):
            voids |= component
    return dilate_mask(voids, VOID_MARGIN_VOXELS)


def _find_defects(
    image: np.ndarray, log_bias: Volume, predicted: np.ndarray, exterior: np.ndarray, is_stripped: bool
) -> np.ndarray:
    """Return the unusable voxels: those of the network that the scan confirms, and blanked ones.

    Zeros are a defect if they reach through the scalp, or if a stripped scan has them on both sides.
    Otherwise they are a lesion that was masked out, or a cavity that skull stripping has removed.
    """
    blank = erode_mask(image == 0, 1)
    if is_stripped:
        return dilate_mask(blank & flip_left_right(blank) & predicted & ~exterior, 2)
    components, component_count = ndimage.label(blank)
    is_distant = ~dilate_mask(~exterior, 4)
    cut = blank & (np.bincount(components[blank & is_distant], minlength=component_count + 1) > 0)[components]
    defects = dilate_mask(cut & ~exterior, 2)
    border = dilate_mask(defects, 1) & ~defects & ~exterior
    if border.any() and np.median(image[border] / np.exp(log_bias.data[border])) < MAX_VOID_BORDER_INTENSITY:
        defects = dilate_mask(defects, VOID_MARGIN_VOXELS)
    if (predicted := predicted & ~dilate_mask(cut, 6)).any():
        # Shading darkens the scalp too.
        bias = _smooth_bias_field(log_bias, ~exterior & ~predicted & ~defects)
        defects |= _select_signal_voids(
            image / resample(bias, log_bias.grid, fill=1).data, predicted, exterior
        )
    return defects


def segment_anatomy(scan: Volume) -> Anatomy:
    """Segment a sanitized scan whose voxels are no finer than about 2 mm. Raises `ScanRefused`."""
    template_to_scan, wm_intensity = localize_brain(scan)
    grid = place_grid(encoding.TISSUE_GRID, template_to_scan)
    image = resample(scan, grid, fill=np.nan).data
    is_outside_view = np.isnan(image)
    image[is_outside_view] = 0
    outputs = load_pretrained_network("tissue").predict(encoding.encode_anatomy_inputs(image / wm_intensity))
    outputs = np.ascontiguousarray(np.moveaxis(outputs, -1, 0))
    probabilities = np.exp(outputs[: len(Label)] - outputs[: len(Label)].max(axis=0))
    probabilities /= probabilities.sum(axis=0)

    intracranial = apply_gaussian_filter(1 - probabilities[Label.BACKGROUND], 0.5)
    exterior = _keep_largest_component(~_keep_largest_component(intracranial > 0.5))
    intracranial = np.where(exterior == (intracranial > 0.5), ~exterior, intracranial)
    labels = (probabilities[1:].argmax(axis=0).astype(np.uint8) + 1) * ~exterior
    min_voxel_count = MIN_COMPONENT_ML / grid.voxel_ml
    is_stripped = _is_stripped(image / wm_intensity, ~exterior)
    predicted = remove_small_components((outputs[TissueOutput.UNUSABLE] > 0) & ~exterior, min_voxel_count)
    log_bias = Volume(outputs[TissueOutput.LOG_BIAS] + np.log(wm_intensity, dtype=np.float32), grid.affine)
    is_defective = is_outside_view | _find_defects(image, log_bias, predicted, exterior, is_stripped)
    unusable = remove_small_components(is_defective & ~exterior, min_voxel_count)
    usable = ~exterior & ~unusable
    quality.validate_brain_volume(np.count_nonzero(usable) * grid.voxel_ml)
    bias = _smooth_bias_field(log_bias, usable)
    return Anatomy(
        template_to_scan=template_to_scan,
        grid=grid,
        image=image / resample(bias, grid, fill=1).data,
        intracranial=intracranial,
        probabilities=probabilities,
        labels=labels,
        lesion=remove_small_components((labels == Label.LESION) & usable, min_voxel_count),
        unusable=unusable,
        bias=bias,
        is_stripped=is_stripped,
        other_contrast_probability=float(
            compute_sigmoid(outputs[TissueOutput.OTHER_CONTRAST][usable]).mean()
        ),
    )
