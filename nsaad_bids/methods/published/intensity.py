"""The published methods' intensity operators: N4, median filter, histogram matching, Otsu and Sobel."""

import numpy as np
import SimpleITK as sitk

from nsaad_bids.imaging.filters import convolve_separable
from nsaad_bids.imaging.threads import get_thread_count
from nsaad_bids.imaging.transforms import resample, resample_mask
from nsaad_bids.imaging.volume import Volume, build_translation

# The paper's images are 12-bit.
INTENSITY_COUNT = 4096
# N4's sample spacing. The samples are not smoothed, since that would merge the tissues' histogram peaks.
N4_SPACING_MM = 6.0
# One level fewer than ITK's default, for speed and for a smoother field near a lesion.
N4_ITERATIONS = (20, 20, 20)


SOBEL_DIFFERENCE, SOBEL_SMOOTHING = np.array([-0.5, 0, 0.5]), np.array([0.25, 0.5, 0.25])


def standardize_intensities(scan: Volume, brain: Volume) -> Volume:
    """Apply N4 and the median filter, and rescale to uint16 in 0..4095. `brain` is a mask on any grid."""
    return scan.with_data(rescale_to_full_range(apply_cross_median(apply_n4(scan, brain).data)))


def apply_n4(scan: Volume, brain: Volume) -> Volume:
    """Divide by the bias field that N4 (Tustison et al. 2010) estimates inside `brain`."""
    coarse = resample(scan, scan.grid.with_spacing(N4_SPACING_MM), nearest=True)
    mask = resample_mask(brain, coarse.grid).data & (coarse.data > 0)
    # The field is fitted along the voxel axes, so ITK does not need the affine, which may have shear.
    image = sitk.GetImageFromArray(coarse.data)
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetNumberOfThreads(get_thread_count())
    n4.SetMaximumNumberOfIterations(N4_ITERATIONS)
    n4.Execute(image, sitk.GetImageFromArray(mask.astype(np.uint8)))
    log_field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image))
    # Far from the brain the field is extrapolated, and must not determine the maximum intensity.
    log_field = log_field.clip(log_field[mask].min(), log_field[mask].max())
    gain = Volume(np.pad(np.exp(-log_field), 1, mode="edge"), coarse.affine @ build_translation((-1, -1, -1)))
    return scan.with_data(scan.data * resample(gain, scan.grid).data)


def apply_cross_median(data: np.ndarray) -> np.ndarray:
    """Return the median of each voxel and its 6-neighbors, by a partial insertion sort."""
    padded = np.pad(data, 1, mode="edge")
    smallest = [data]
    for axis in range(3):
        for shift in (slice(0, -2), slice(2, None)):
            value = padded[tuple(shift if other == axis else slice(1, -1) for other in range(3))]
            for rank, current in enumerate(smallest):
                smallest[rank], value = np.minimum(current, value), np.maximum(current, value)
            smallest = [*smallest, value][:4]
    return smallest[3]


def rescale_to_full_range(data: np.ndarray) -> np.ndarray:
    return quantize_intensities((data - data.min()) * ((INTENSITY_COUNT - 1) / np.ptp(data)))


def quantize_intensities(data: np.ndarray) -> np.ndarray:
    return np.rint(data).clip(0, INTENSITY_COUNT - 1).astype(np.uint16)


def match_histogram(image: np.ndarray, mask: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Map `image` monotonically, so that its histogram inside `mask` is that of the `reference` values."""
    counts, reference_counts = (
        np.bincount(values, minlength=INTENSITY_COUNT) for values in (image[mask], reference)
    )
    occupied = np.flatnonzero(counts)
    ranks = (np.cumsum(counts) - counts / 2)[occupied] / counts.sum()
    targets = np.searchsorted(np.cumsum(reference_counts) / reference_counts.sum(), ranks)
    # Intensities outside the mask's range, such as a lesion's, are extrapolated to the ends of the range.
    lookup = np.interp(
        np.arange(INTENSITY_COUNT), [-1, *occupied, INTENSITY_COUNT], [0, *targets, INTENSITY_COUNT - 1]
    )
    return quantize_intensities(lookup)[image]


def compute_otsu_threshold(values: np.ndarray) -> int:
    """Return the integer t that maximizes the between-class variance of `values` <= t and `values` > t."""
    counts = np.bincount(values)
    lower_fraction = np.cumsum(counts) / len(values)
    moment = np.cumsum(counts * np.arange(len(counts))) / len(values)
    return int(
        np.argmax(
            (moment[-1] * lower_fraction - moment) ** 2
            / np.maximum(lower_fraction * (1 - lower_fraction), 1e-12)
        )
    )


def compute_gradient_magnitude(volume: Volume) -> np.ndarray:
    """Return the 3D Sobel gradient magnitude per mm. It is zero on the grid's faces, which are not edges."""
    squared = np.zeros(volume.grid.shape, np.float32)
    for axis, spacing_mm in enumerate(volume.grid.spacing_mm):
        taps = [SOBEL_DIFFERENCE / spacing_mm if other == axis else SOBEL_SMOOTHING for other in range(3)]
        squared += convolve_separable(volume.data, taps) ** 2
    return np.pad(np.sqrt(squared[1:-1, 1:-1, 1:-1]), 1)
