"""Measure a scan's covariate volumes from its stored segmentations."""

from nsaad_bids.analysis.volumes import compute_volumes
from nsaad_bids.derivatives.manual_masks import read_stored_image
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume

TISSUE_ENDING = "desc-tissue_dseg.nii.gz"


def measure_stored_volumes(
    paths: DerivativePaths, mask: Volume, template_to_scan: Transform
) -> dict[str, float] | None:
    """Return the volumes for ``mask`` in ml, or None if there are no tissue labels, as from release 0.1."""
    if not paths.get_native_path(TISSUE_ENDING).exists():
        return None

    def read_volume(ending: str) -> Volume:
        return read_stored_image(paths.get_native_path(ending)).volume

    return compute_volumes(
        tissues=read_volume(TISSUE_ENDING),
        structures=read_volume("desc-parts_dseg.nii.gz"),
        intracranial_mask=read_volume("desc-intracranial_mask.nii.gz"),
        lesion_mask=mask,
        scan_to_template=template_to_scan.inverse,
    )
