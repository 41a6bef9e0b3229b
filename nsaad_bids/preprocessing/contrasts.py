"""Bring a subject's FLAIR and T2w onto the T1w, or name the reason why one cannot be used."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.filters import smooth_to_resolution
from nsaad_bids.imaging.nifti import ImageSource, read_image
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.networks.encoding import Label
from nsaad_bids.preprocessing.intensity import sanitize_intensities
from nsaad_bids.preprocessing.scan import AlignedScan
from nsaad_bids.registration.rigid import MIN_GRADIENT_AGREEMENT, register_rigid

# The limits of each tissue's median intensity, as a multiple of WM's. A T1w has a GM ratio under 0.9.
INTENSITY_RATIOS = {
    "FLAIR": {Label.VENTRICLE: (0.0, 1.0), Label.GM: (0.9, 2.0)},
    "T2w": {Label.VENTRICLE: (1.3, 20.0), Label.GM: (1.0, 3.0)},
}
# With less of the brain in view, neither the registration nor the intensities are reliable.
MIN_COVERAGE = 0.3


def add_contrasts(scan: AlignedScan, sources: Mapping[str, ImageSource]) -> AlignedScan:
    """Return the scan with each usable contrast, and with a warning for each of the others."""
    contrasts, warnings = {}, []
    for suffix in (suffix for suffix in INTENSITY_RATIOS if suffix in sources):
        try:
            contrasts[suffix] = _register_contrast(scan, suffix, sources[suffix])
        except ScanRefused as error:
            warnings.append(f"The {suffix} was not used: {error}.")
    return replace(scan, contrasts=contrasts, contrast_warnings=tuple(warnings))


def _register_contrast(scan: AlignedScan, suffix: str, source: ImageSource) -> Volume:
    image, anatomy = sanitize_intensities(read_image(source).volume), scan.anatomy
    t1w_to_image, agreement = register_rigid(scan.uncorrected, image, scan.intracranial_mask)
    if not agreement >= MIN_GRADIENT_AGREEMENT:
        raise ScanRefused(
            f"it does not register to the T1w: its gradient agreement is {agreement:.2f}, "
            f"under {MIN_GRADIENT_AGREEMENT}"
        )
    values = resample(image, anatomy.grid, t1w_to_image).data
    if (coverage := float(np.mean(values[anatomy.labels > 0] > 0))) < MIN_COVERAGE:
        raise ScanRefused(f"it covers {coverage:.0%} of the brain, under {MIN_COVERAGE:.0%}")

    def get_median(label: Label) -> float:
        tissue_values = values[(anatomy.probabilities[label] > 0.8) & (values > 0)]
        return float(np.median(tissue_values)) if tissue_values.size else np.nan

    wm_intensity = get_median(Label.WM)
    for label, (low, high) in INTENSITY_RATIOS[suffix].items():
        if not low <= (ratio := get_median(label) / wm_intensity) <= high:
            tissue = "ventricular CSF" if label == Label.VENTRICLE else "gray matter"
            raise ScanRefused(
                f"its contrast is not that of a {suffix}: {tissue} is {ratio:.2f} times as bright as white "
                f"matter, outside {low:g} to {high:g}"
            )
    grid = scan.uncorrected.grid
    registered = resample(smooth_to_resolution(image, grid.spacing_mm.min()), grid, t1w_to_image)
    return registered.with_data(registered.data * scan.intracranial_mask.data / np.float32(wm_intensity))
