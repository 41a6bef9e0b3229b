"""Quality control. A scan that cannot be analyzed is refused, never reported as free of lesions."""

from dataclasses import dataclass

import numpy as np

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.volume import Grid

# A scan is refused beyond each MIN_ or MAX_ limit, and gets a warning beyond each WARNING_ limit.
MIN_NCC, WARNING_NCC = 0.72, 0.76
MIN_CONTRAST, WARNING_CONTRAST = 0.2, 0.35
MIN_COVERAGE, WARNING_COVERAGE = 0.7, 0.97
MAX_OTHER_CONTRAST_PROBABILITY = 0.7
MAX_MISORIENTATION_PROBABILITY = 0.5
# 1 - GM / WM. A thick spin-echo scan has about 0.08.
MIN_GM_WM_CONTRAST = 0.03
MIN_THICKNESS_MM = 60.0
# Well under the smallest adult brain, even with a hemisphere removed.
MIN_BRAIN_VOLUME_ML = 300.0
# The template's size over the head's, along any direction.
MIN_SCALE, MAX_SCALE = 0.75, 1.7
# The median distance between the localizer's coordinates and their affine fit is about 3.5 mm for a head.
MAX_LOCALIZATION_RESIDUAL_MM = 8.0

_NOT_A_HEAD = "It may be a slab, FLAIR, or otherwise not a T1-weighted scan of a head"
_NOT_T1W = "This may be T2w, FLAIR or CT"


@dataclass(frozen=True)
class Quality:
    """Image quality metrics of one scan."""

    match: float
    """The normalized cross-correlation of the high-pass filtered scan and target. Higher is better."""
    contrast: float
    """1 - CSF / WM intensity."""
    coverage: float
    """The fraction of the brain that is examined."""
    stripped: bool
    warnings: tuple[str, ...] = ()
    """One sentence for each metric beyond its warning limit, and for each FLAIR or T2w that is not used."""


def validate_extent(grid: Grid) -> None:
    if (thickness_mm := min(grid.spacing_mm * grid.shape)) < MIN_THICKNESS_MM:
        raise ScanRefused(
            f"the scan is a slab: it is {thickness_mm:.0f} mm thick, under {MIN_THICKNESS_MM:g} mm"
        )


def validate_brain_volume(volume_ml: float) -> None:
    if volume_ml < MIN_BRAIN_VOLUME_ML:
        raise ScanRefused(
            f"too little brain was found: {volume_ml:.0f} ml, under {MIN_BRAIN_VOLUME_ML:g} ml. {_NOT_A_HEAD}"
        )


def validate_orientation(misorientation_probability: float) -> None:
    if misorientation_probability > MAX_MISORIENTATION_PROBABILITY:
        raise ScanRefused(
            "the header's orientation does not match the anatomy, so left and right are unknown: the "
            f"probability of swapped or flipped axes is {misorientation_probability:.2f}, over "
            f"{MAX_MISORIENTATION_PROBABILITY}. Convert the scan again from its source"
        )


def validate_localization(scan_to_template: np.ndarray, residual_mm: float) -> None:
    if residual_mm > MAX_LOCALIZATION_RESIDUAL_MM:
        raise ScanRefused(
            f"the anatomy does not fit the template: the affine's residual is {residual_mm:.1f} mm, over "
            f"{MAX_LOCALIZATION_RESIDUAL_MM:g} mm. {_NOT_A_HEAD}"
        )
    linear = scan_to_template[:3, :3]
    largest, _, smallest = np.linalg.svd(linear, compute_uv=False)
    smallest *= np.sign(np.linalg.det(linear))
    if smallest < MIN_SCALE or largest > MAX_SCALE:
        raise ScanRefused(
            f"the head's size is implausible: it fits the template at scales of {smallest:.2f} to "
            f"{largest:.2f}, outside {MIN_SCALE} to {MAX_SCALE}. {_NOT_A_HEAD}, or its voxel sizes are wrong"
        )


def validate_predicted_contrast(other_contrast_probability: float) -> None:
    if other_contrast_probability > MAX_OTHER_CONTRAST_PROBABILITY:
        raise ScanRefused(
            "the contrast is not T1-weighted: the probability of another contrast is "
            f"{other_contrast_probability:.2f}, over {MAX_OTHER_CONTRAST_PROBABILITY}. {_NOT_T1W}"
        )


def validate_tissue_contrast(tissue_intensities: tuple[float, float, float]) -> None:
    csf, gm, wm = tissue_intensities
    for name, darker, brighter, limit in (
        ("CSF is darker than white matter", csf, wm, MIN_CONTRAST),
        ("gray matter is darker than white matter", gm, wm, MIN_GM_WM_CONTRAST),
        ("CSF is darker than gray matter", csf, gm, MIN_GM_WM_CONTRAST),
    ):
        contrast = 1 - darker / brighter if brighter > 0 else 0.0
        # Negated, so that a tissue without voxels, whose intensity is NaN, fails too.
        if not contrast >= limit:
            raise ScanRefused(
                f"the contrast is not T1-weighted: {name} by {contrast:.0%}, under {limit:.0%}. {_NOT_T1W}"
            )


def validate_coverage(coverage: float) -> None:
    if coverage < MIN_COVERAGE:
        raise ScanRefused(
            f"the scan is a slab, or has a large artifact: its coverage of the brain is {coverage:.0%}, "
            f"under {MIN_COVERAGE:.0%}"
        )


def evaluate_quality(
    ncc: float,
    tissue_intensities: tuple[float, float, float],
    coverage: float,
    stripped: bool,
) -> Quality:
    """Return the metrics with their warnings, or raise `ScanRefused` for a wrong contrast or a poor fit."""
    validate_tissue_contrast(tissue_intensities)
    if not ncc >= MIN_NCC:
        raise ScanRefused(f"the registration failed: its match is {ncc:.2f}, under {MIN_NCC}. {_NOT_A_HEAD}")
    contrast = 1 - tissue_intensities[0] / tissue_intensities[2]
    warnings = {
        f"The match to the template is {ncc:.2f}, under {WARNING_NCC}; check the registration.": ncc
        < WARNING_NCC,
        f"The tissue contrast is {contrast:.2f}, under {WARNING_CONTRAST}.": contrast < WARNING_CONTRAST,
        f"{1 - coverage:.0%} of the brain was left out: the scan has no usable signal there, or at its "
        "mirror image.": coverage < WARNING_COVERAGE,
    }
    return Quality(
        ncc, contrast, coverage, stripped, tuple(text for text, applies in warnings.items() if applies)
    )
