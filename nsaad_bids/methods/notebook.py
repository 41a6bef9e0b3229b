"""What a result offers for interactive use: display, figures, tables, other spaces and lesion filling."""

# The mixin's methods are annotated with its only subclass.
# mypy: disable-error-code="misc"

import base64
import html
from pathlib import Path
from typing import TYPE_CHECKING

import nibabel as nb
import numpy as np
lazy import pandas as pd
lazy from PIL.Image import Image

from nsaad_bids.errors import OutputError
from nsaad_bids.files import write_file
from nsaad_bids.imaging.nifti import serialize_nifti
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.finding_table import FINDING_COLUMN_NAMES, build_finding_row
from nsaad_bids.preprocessing.spaces import load_corrected_atlas, warp_mask_to_template
from nsaad_bids.tabular import serialize_table
lazy from nsaad_bids.analysis.atlas_files import read_atlas, select_atlas_space
lazy from nsaad_bids.analysis.figures import draw_mask_figure, serialize_png
lazy from nsaad_bids.analysis.filling import fill_lesion
lazy from nsaad_bids.analysis.lesion_load import load_builtin_regions
lazy from nsaad_bids.analysis.output_spaces import OutputSpace, load_standard_space
lazy from nsaad_bids.analysis.volumes import compute_volumes

if TYPE_CHECKING:
    from nsaad_bids.methods.detection import DetectionResult

DISPLAYED_COLUMNS = ["side", "volume_ml", "regions", "intensity", "p_value"]


class NotebookMixin:
    def _repr_html_(self: DetectionResult) -> str:
        """Return the display for Jupyter: the summary, any quality warnings, the figure and the table."""
        summary = f"Findings: {len(self.findings)}. Volume: {self.volume_ml:.1f} ml."
        if self.p_value is not None:
            summary += f" p-value: {self.p_value:.3g}."
        png = base64.b64encode(serialize_png(self.plot())).decode()
        parts = [
            f"<p><b>{summary}</b></p>",
            *(f"<p>Warning: {html.escape(warning)}</p>" for warning in self.quality.warnings),
            f'<img alt="Axial slices with the mask outlined" src="data:image/png;base64,{png}">',
        ]
        if self.findings:
            parts.append(self.to_dataframe()[DISPLAYED_COLUMNS].to_html(float_format="{:.3g}".format))
        return "\n".join(parts)

    def plot(self: DetectionResult) -> Image:
        """Return axial slices of the brain in template space, with the mask outlined.

        The figure shows no face. Jupyter displays it, and its ``save`` method writes it to a file.
        """
        brain = self.template_brain
        return draw_mask_figure(Volume(np.asarray(brain.dataobj), brain.affine), self.template_mask_volume)

    def to_dataframe(self: DetectionResult) -> pd.DataFrame:
        """Return one row for each finding, indexed by its label, with the columns of the findings table."""
        rows = [build_finding_row(finding) for finding in self.findings]
        return pd.DataFrame(rows, columns=FINDING_COLUMN_NAMES).set_index("index")

    def save(self: DetectionResult, output_directory: str | Path, *, overwrite: bool = False) -> list[Path]:
        """Write the masks, the findings' labels and table, and the figure, and return their paths.

        Raises OutputError if one of the files exists and ``overwrite`` is false, since it may hold edits.
        """
        contents: dict[str, bytes | str] = {
            "desc-anomaly_mask.nii.gz": serialize_nifti(self.mask),
            "desc-anomaly_dseg.nii.gz": serialize_nifti(self.labels),
            "desc-anomaly_dseg.tsv": serialize_table(
                FINDING_COLUMN_NAMES, map(build_finding_row, self.findings)
            ),
            f"space-{self.model.atlas.space}_desc-anomaly_mask.nii.gz": serialize_nifti(self.template_mask),
            "desc-anomaly_mask.png": serialize_png(self.plot()),
        }
        paths = [Path(output_directory, name) for name in contents]
        if not overwrite and (existing_path := next((path for path in paths if path.exists()), None)):
            raise OutputError(f"{existing_path} exists: pass overwrite=True to replace it")
        for path in paths:
            write_file(path, contents[path.name])
        return paths

    def get_mask(self: DetectionResult, space: str) -> nb.Nifti1Image:
        """Return the mask (uint8) on the 1 mm grid of ``space``.

        ``space`` is ``MNI152NLin6Asym``, ``MNI152NLin2009cAsym`` or the name of the model's template.
        """
        if space == self.model.atlas.space:
            return self.template_mask
        output_space = load_standard_space(space)
        return output_space.to_image(self._warp_mask(output_space))

    def compute_loads(
        self: DetectionResult, atlas: str | Path | None = None, *, space: str | None = None
    ) -> pd.DataFrame:
        """Return the lesion load of each region of an atlas.

        Parameters
        ----------
        atlas : path, optional
            A label map, a probability map or a 4D stack, as for ``--atlas``. Default: the built-in regions.
        space : str, optional
            The space of an atlas whose name has no ``space-`` or ``tpl-`` entity. Default: the model's.

        Returns
        -------
        pandas.DataFrame
            Indexed by region, with the columns ``fraction``, ``volume_ml`` and, for ``atlas``,
            ``max_section_fraction``. A region that was not examined has NaN.
        """
        template = OutputSpace(self.model.atlas.space, self.model.atlas.output_grid)
        if atlas is None:
            regions = load_builtin_regions(template)
        else:
            path = Path(atlas)
            regions = read_atlas(path, select_atlas_space(path, space, template, {template.name: template}))
        unexamined = (np.asarray(self.template_brain.dataobj) > 0) & ~self.template_coverage_volume.data
        unexamined &= ~self.template_mask_volume.data
        voxels = np.flatnonzero(self._warp_mask(regions.space).data)
        loads = regions.compute_loads(voxels, template.grid, np.flatnonzero(unexamined))
        table = pd.DataFrame(vars(loads), index=pd.Index(regions.names, name="region"))
        return table if regions.has_sections else table.drop(columns="max_section_fraction")

    def compute_volumes(self: DetectionResult, mask: Volume | None = None) -> dict[str, float]:
        """Return the native-space volumes of ``summary_volumes.tsv`` in ml, by column name.

        ``mask`` replaces the result's own lesion mask.
        """
        detection = self.detection
        return compute_volumes(
            tissues=detection.tissue_labels,
            structures=detection.structures,
            intracranial_mask=detection.preprocessed.intracranial_mask,
            lesion_mask=detection.mask if mask is None else resample(mask, detection.mask.grid, nearest=True),
            scan_to_template=self.template_to_scan.inverse,
        )

    def fill_lesion(self: DetectionResult) -> nb.Nifti1Image:
        """Return the scan (float32, on the input grid) with the mask filled from the other hemisphere."""
        scan = self.image.volume
        mask = self.manual_mask or resample(self.detection.mask, scan.grid, nearest=True)
        return self.image.to_source_grid(
            fill_lesion(scan, mask, self.template_to_scan, load_corrected_atlas())
        )

    def _warp_mask(self: DetectionResult, space: OutputSpace) -> Volume:
        return warp_mask_to_template(
            self.detection.mask, space.grid, space.compose_with(self.template_to_scan)
        )
