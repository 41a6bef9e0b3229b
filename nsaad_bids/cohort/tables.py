"""Write the cohort's tables, overlap maps and derived masks, holding a few scans' images at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nsaad_bids.analysis.lesion_load import load_builtin_regions
from nsaad_bids.analysis.output_spaces import OutputSpace, load_standard_space
from nsaad_bids.analysis.volumes import VOLUME_DESCRIPTIONS
from nsaad_bids.cohort import columns
from nsaad_bids.cohort.entries import Cohort, CohortEntry
from nsaad_bids.cohort.final_masks import FinalMask, read_named_image
from nsaad_bids.cohort.load_tables import LoadTables, Row
from nsaad_bids.cohort.methods_text import format_cohort_methods
from nsaad_bids.cohort.overlap import OVERLAP_DESCRIPTIONS, OverlapMap
from nsaad_bids.cohort.spaces import SpaceOptions, read_atlases, read_output_template, write_space_outputs
from nsaad_bids.derivatives.paths import MASK_ENDING
from nsaad_bids.derivatives.schema import FAILED, REFUSED, Columns
from nsaad_bids.derivatives.serializers import ICBM_2009_URL
from nsaad_bids.files import serialize_json, update_file, write_file
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import serialize_nifti
from nsaad_bids.imaging.threads import get_thread_count
from nsaad_bids.preprocessing.spaces import load_corrected_atlas
from nsaad_bids.tabular import serialize_table
lazy from nsaad_bids.analysis.figures import draw_overlap_figure, serialize_png

# Each thread holds one scan's images, up to about 300 MB.
MAX_SCAN_THREADS = 4
# The grey level of white matter in the overlap figure.
FIGURE_WM_LEVEL = 170


def build_summary_row(entry: CohortEntry, truth: Path | None = None) -> Row:
    """Return the entry's row of summary.tsv."""
    record = entry.record
    row: Row = columns.build_identity_cells(entry.scan) | {
        "status": record.status,
        "reason": record.reason,
        "model_id": record.model_id,
        "review": entry.rating.review,
        "marks": str(entry.rating),
    }
    if record.ok:
        sides = {finding["side"] for finding in entry.digest.findings if not finding["candidate"]}
        row |= {
            "n_findings": record.finding_count,
            "side": "both" if len(sides) > 1 else next(iter(sides), None),
            "volume_ml": record.volume_ml,
            "brain_ml": record.brain_ml,
            "score": record.score,
            "p_value": record.p_value,
            "edited": bool(record.edited),
            "match": record.match,
            "contrast": record.contrast,
            "coverage": record.coverage,
            "doubts": " ".join(record.qc_warnings),
            "contrasts": "+".join(record.contrasts),
        }
    # Release 0.1 did not keep the automatic mask of an edited scan, so there is nothing to score.
    is_scorable = record.ok and (record.pipeline_version > 0 or record.automatic_volume_ml is not None)
    if truth and (is_scorable or record.status in (REFUSED, FAILED)):
        mask = entry.final.automatic if record.ok else None
        metrics = compute_segmentation_metrics(mask, read_named_image(truth).volume)
        row |= {
            "detected": metrics.detected,
            "dice": metrics.dice,
            "truth_ml": metrics.truth_ml,
            "volume_error_ml": metrics.volume_error_ml,
        }
    return row


def _build_edit_cells(final: FinalMask) -> Row:
    volume_ml, added_ml, automatic_ml = (
        final.volume_ml,
        final.added_ml,
        final.entry.record.automatic_volume_ml,
    )
    cells: Row = {"origin": final.entry.origin, "volume_ml": volume_ml}
    if automatic_ml is None or added_ml is None:
        return cells
    shared_ml, total_ml = volume_ml - added_ml, volume_ml + automatic_ml
    return cells | {
        "automatic_volume_ml": automatic_ml,
        "added_ml": added_ml,
        "removed_ml": max(round(automatic_ml - shared_ml, 3), 0.0),
        "automatic_dice": 2 * shared_ml / total_ml if total_ml else 1.0,
    }


@dataclass
class _ScanOutputs:
    """What the cohort's files need of one scan. Only `row` is set for a scan that is not included."""

    row: Row
    final_row: Row = field(default_factory=dict)
    voxels: dict[OutputSpace, np.ndarray] = field(default_factory=dict)
    uncovered_voxels: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    files: list[Path] = field(default_factory=list)


class CohortWriter:
    """Exhaust `add_entries`, and then call `write_tables`. The constructor reads and validates the options.

    Attributes
    ----------
    rows : list of dict
        The rows of summary.tsv.
    templates : dict of OutputSpace
        The spaces of the scans' models, by name.
    overlaps : dict of OverlapMap
        By space.
    cohort_files, scan_files : list of Path
        The files that describe the cohort, and the derived masks and transforms of single scans.
    """

    def __init__(self, cohort: Cohort, output_directory: Path, options: SpaceOptions) -> None:
        self.cohort, self.output_directory = cohort, output_directory
        self.identity_columns = columns.build_identity_columns(entry.scan for entry in cohort.entries)
        examples = {entry.record.template: entry for entry in cohort.entries if entry.record.ok}
        self.templates = {
            name: OutputSpace(name, entry.final.template_voxels[0], ICBM_2009_URL)
            for name, entry in examples.items()
        }
        self.standard_spaces = [load_standard_space(name) for name in options.output_spaces]
        self.output_template: OutputSpace | None = None
        if options.output_template:
            reserved_names = [*self.templates, *options.output_spaces]
            self.output_template = read_output_template(options.output_template, reserved_names)
        atlases = read_atlases(options, self.templates, self.output_template) if self.templates else {}
        self.builtin_regions = {space: load_builtin_regions(space) for space in self.templates.values()}
        self.builtin_loads = [LoadTables(None, regions) for regions in self.builtin_regions.values()][:1]
        self.atlas_loads = [LoadTables(label, regions) for label, regions in atlases.items()]
        spaces = [*self.templates.values(), *self.standard_spaces, self.output_template]
        spaces += [regions.space for regions in atlases.values()]
        self.overlaps = {space: OverlapMap(space) for space in dict.fromkeys(spaces) if space}
        self.other_spaces = [space for space in self.overlaps if space not in self.builtin_regions]
        self.rows: list[Row] = []
        self.final_rows: list[Row] = []
        self.cohort_files: list[Path] = []
        self.scan_files: list[Path] = []

    def add_entries(self) -> Iterator[None]:
        """Process the cohort's entries, and yield after each. Threads write the scans' masks."""
        entries = self.cohort.entries
        thread_count = min(get_thread_count(), MAX_SCAN_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            results = pool.map(self._write_scan_outputs, entries, buffersize=2 * thread_count)
            for entry, outputs in zip(entries, results, strict=True):
                self.rows.append(outputs.row)
                if entry.included:
                    self._add_included_scan(entry, outputs)
                yield

    def _write_scan_outputs(self, entry: CohortEntry) -> _ScanOutputs:
        outputs = _ScanOutputs(build_summary_row(entry, self.cohort.truths.get(entry.name)))
        if not entry.included:
            return outputs
        final, template = entry.final, self.templates[entry.record.template]
        outputs.voxels[template], outputs.uncovered_voxels = final.template_voxels[1], final.uncovered_voxels
        masks = {
            "native_mask": entry.paths.mask,
            "template_mask": entry.paths.get_template_path(template.name, MASK_ENDING),
        }
        if self.cohort.reviewed:
            masks["native_mask"], masks["template_mask"] = final.write_final_masks()
        for space in self.other_spaces:
            paths, outputs.voxels[space] = write_space_outputs(
                final, space, is_reviewed=self.cohort.reviewed, has_transforms=space in self.standard_spaces
            )
            masks[self._get_mask_column(space)] = paths[0]
            outputs.files += paths[1:]
        for tables in self.atlas_loads:
            # The scan's model has another release of the symmetric template than the atlas is read on.
            if (space := tables.regions.space) not in outputs.voxels:
                outputs.voxels[space] = final.warp_to_grid(space.grid)
        outputs.files += masks.values()
        outputs.final_row = outputs.row | _build_edit_cells(final)
        outputs.final_row |= dict.fromkeys(VOLUME_DESCRIPTIONS) | (final.volumes_ml or {})
        outputs.final_row["template_volume_ml"] = len(outputs.voxels[template]) * template.grid.voxel_ml
        outputs.final_row |= {name: entry.paths.get_relative_name(path) for name, path in masks.items()}
        return outputs

    def _get_mask_column(self, space: OutputSpace) -> str:
        return "output_template_mask" if space is self.output_template else f"{space.name}_mask"

    def _add_included_scan(self, entry: CohortEntry, outputs: _ScanOutputs) -> None:
        template = self.templates[entry.record.template]
        for space in (template, *self.other_spaces):
            self.overlaps[space].add_scan(
                entry.scan.subject, outputs.voxels[space], template, outputs.uncovered_voxels
            )
        for tables in (*self.builtin_loads, *self.atlas_loads):
            regions = self.builtin_regions[template] if tables.label is None else tables.regions
            loads = regions.compute_loads(
                outputs.voxels[regions.space], template.grid, outputs.uncovered_voxels
            )
            tables.add_scan(outputs.row, loads)
        self.final_rows.append(outputs.final_row)
        self.scan_files += outputs.files

    def write_tables(self) -> None:
        truth_columns = columns.TRUTH_COLUMNS if self.cohort.truths else {}
        review_columns = columns.REVIEW_COLUMNS if self.cohort.reviewed else {}
        self._write_table("summary", columns.RESULT_COLUMNS | truth_columns | review_columns, self.rows)
        mask_columns = columns.describe_columns(
            **{
                self._get_mask_column(space): f"The final mask in the space {space.name}"
                for space in self.other_spaces
            }
        )
        self._write_table("summary_final", columns.FINAL_COLUMNS | mask_columns, self.final_rows)
        volume_columns = columns.describe_columns(**VOLUME_DESCRIPTIONS)
        lesion_column = {"volume_ml": columns.FINAL_COLUMNS["volume_ml"]}
        self._write_table(
            "summary_volumes", lesion_column | volume_columns | columns.WARNING_COLUMNS, self.final_rows
        )
        for tables in (*self.builtin_loads, *self.atlas_loads):
            for table in tables.build_tables(self.identity_columns):
                self._write_table(*table)
        for overlap in self.overlaps.values():
            self._write_overlap_maps(overlap)
        atlas_spaces = {str(tables.label): tables.regions.space.name for tables in self.atlas_loads}
        space_names = [space.name for space in self.other_spaces]
        self.write_text("summary_methods.txt", format_cohort_methods(self.cohort, space_names, atlas_spaces))

    def _write_overlap_maps(self, overlap: OverlapMap) -> None:
        """The counts and the figure need two subjects: for one they would only repeat the mask."""
        space, is_group = overlap.space, overlap.subject_count > 1
        fields = {
            "People": overlap.subject_count,
            "SpatialReference": space.uri,
            "Sources": ["bids::summary.tsv"],
        }
        for ending, volume in overlap.get_maps(has_counts=is_group).items():
            stem = f"space-{space.name}_{ending}"
            self._write_bytes(f"{stem}.nii.gz", serialize_nifti(space.to_image(volume)))
            self.write_text(
                f"{stem}.json", serialize_json({"Description": OVERLAP_DESCRIPTIONS[ending]} | fields)
            )
        if is_group and space.name in self.templates:
            atlas = load_corrected_atlas()
            brain = atlas.to_volume(FIGURE_WM_LEVEL * atlas.head * atlas.brain)
            figure = draw_overlap_figure(brain, overlap.lesion_counts, overlap.subject_count)
            self._write_bytes(f"space-{space.name}_desc-lesioned_counts.png", serialize_png(figure))

    def _write_table(self, name: str, table_columns: Columns, rows: Sequence[Row]) -> None:
        table_columns = self.identity_columns | table_columns
        self.write_text(f"{name}.tsv", serialize_table(list(table_columns), rows))
        self.write_text(f"{name}.json", serialize_json(table_columns))

    def _write_bytes(self, name: str, content: bytes) -> None:
        write_file(self.output_directory / name, content)
        self.cohort_files.append(self.output_directory / name)

    def write_text(self, name: str, text: str) -> None:
        update_file(self.output_directory / name, text)
        self.cohort_files.append(self.output_directory / name)
