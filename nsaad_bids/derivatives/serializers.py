"""The table of a scan's image outputs, and the content of each image, table and transform file."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

lazy import nibabel as nb

from nsaad_bids.bids.entities import CONTRAST_SUFFIXES
from nsaad_bids.derivatives.paths import DerivativePaths, get_sidecar_path, get_sidecar_paths
from nsaad_bids.derivatives.schema import (
    FINDING_COLUMNS,
    LABEL_COLUMNS,
    PAIR_COLUMNS,
    Columns,
    build_pair_row,
)
from nsaad_bids.errors import OutputError
from nsaad_bids.files import serialize_json
from nsaad_bids.tabular import serialize_table
lazy from nsaad_bids.imaging.itk import write_transform
lazy from nsaad_bids.imaging.nifti import MNI152, SourceImage, serialize_nifti, to_nifti
lazy from nsaad_bids.imaging.threads import get_thread_count
lazy from nsaad_bids.imaging.transforms import Transform
lazy from nsaad_bids.methods.detection import DetectionResult
lazy from nsaad_bids.methods.finding_table import build_finding_row
lazy from nsaad_bids.methods.results import TISSUE_NAMES
lazy from nsaad_bids.preprocessing.atlas import BRAIN_STRUCTURES

Row = dict[str, Any]
Contents = dict[Path, bytes | str]
Serializer = Callable[[], Contents]
# A dataclass evaluates its annotations, which would trigger the lazy imports. These aliases defer that.
type Image = nb.Nifti1Image
type ResultGetter[T] = Callable[[DetectionResult], T]
ICBM_2009_URL = "https://www.bic.mni.mcgill.ca/ServicesAtlases/ICBM152NLin2009"
TEMPLATE_RESOLUTION = "The template's own grid"
STDERR_DESCRIPTOR = 2
# ITK's HDF5 library is not thread-safe.
_HDF5_LOCK = Lock()


@dataclass(frozen=True)
class ImageOutput:
    """One image, its sidecar and, for a label image, its table."""

    name: str
    """The file name between the scan's entities and the extension."""
    description: str
    get_image: ResultGetter[Image | None]
    """Returns None where the method has no such image."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)
    get_rows: ResultGetter[list[Row]] | None = None
    is_template_space: bool = False
    is_automatic: bool = False
    """Whether it comes from the automatic detection, if there is one, even when the mask is edited."""
    contrast: str | None = None
    """The suffix of the input that it is a registered copy of."""
    is_invalidated_by_edit: bool = False

    def get_path(self, paths: DerivativePaths, space: str) -> Path:
        ending = f"{self.name}.nii.gz"
        return (
            paths.get_template_path(space, ending)
            if self.is_template_space
            else paths.get_native_path(ending)
        )

    def get_all_paths(self, paths: DerivativePaths, space: str) -> list[Path]:
        path = self.get_path(paths, space)
        sidecars = get_sidecar_paths(path, is_template_space=self.is_template_space)
        return [path, *sidecars, *([get_sidecar_path(path, ".tsv")] if self.get_rows else [])]

    def serialize(
        self, paths: DerivativePaths, space: str, image: nb.Nifti1Image, rows: list[Row] | None = None
    ) -> Contents:
        path, content = self.get_path(paths, space), serialize_nifti(image)
        source = paths.scan.contrasts[self.contrast] if self.contrast else paths.scan
        fields = {"Description": self.description, "Sources": [source.uri]}
        if self.is_template_space:
            fields |= {"SpatialReference": ICBM_2009_URL, "Resolution": TEMPLATE_RESOLUTION}
        else:
            fields |= {"SpatialReference": paths.scan.uri}
        if self.name.endswith("_mask"):
            fields |= {"MaskChecksum": hashlib.sha256(content).hexdigest()}
        sidecar = serialize_json({**fields, **self.fields, **self.columns})
        contents: Contents = {path: content}
        contents |= dict.fromkeys(get_sidecar_paths(path, is_template_space=self.is_template_space), sidecar)
        if rows is not None:
            contents[get_sidecar_path(path, ".tsv")] = serialize_table([*LABEL_COLUMNS, *self.columns], rows)
        return contents


def _get_candidate_labels(result: DetectionResult) -> nb.Nifti1Image | None:
    if not result.detection.candidates:
        return None
    labels = result.detection.cluster_labels
    return result.image.to_source_grid(labels.with_data(labels.data * (labels.data > len(result.findings))))


def _describe_contrast(suffix: str) -> ImageOutput:
    return ImageOutput(
        f"desc-preproc_{suffix}",
        f"The brain of the {suffix}, rigidly registered to the T1w",
        lambda result: result.registered_contrasts.get(suffix),
        {"SkullStripped": True},
        contrast=suffix,
    )


def _build_name_rows(names: tuple[str, ...]) -> list[Row]:
    return [{"index": index, "name": name} for index, name in enumerate(names, start=1)]


TEMPLATE_MASK = ImageOutput(
    "desc-anomaly_mask",
    "The mask, on the template's grid",
    lambda result: result.template_mask,
    {"Type": "Lesion"},
    is_template_space=True,
)
AUTOMATIC_MASK = ImageOutput(
    "desc-automatic_mask",
    "The detected mask, before any edit",
    lambda result: result.mask if result.manual_mask is None else None,
    {"Type": "Lesion"},
    is_automatic=True,
)
LABELS = ImageOutput(
    "desc-anomaly_dseg",
    "One label for each finding, the strongest first",
    lambda result: result.labels,
    columns=FINDING_COLUMNS,
    get_rows=lambda result: [build_finding_row(finding) for finding in result.findings],
)
CANDIDATES = ImageOutput(
    "desc-candidates_dseg",
    "The strongest clusters under the threshold, which a rater can add. Their labels follow the findings'",
    _get_candidate_labels,
    columns=FINDING_COLUMNS,
    get_rows=lambda result: [build_finding_row(each, "candidate") for each in result.detection.candidates],
    is_invalidated_by_edit=True,
)
# The slowest to serialize come first, since threads share the work.
IMAGE_OUTPUTS = (
    ImageOutput(
        "desc-preproc_T1w",
        "The bias-corrected brain, on the template's grid",
        lambda result: result.template_brain,
        {"SkullStripped": True},
        is_template_space=True,
    ),
    ImageOutput(
        "desc-anomaly_score",
        "The anomaly score of each voxel. Higher is more abnormal",
        lambda result: result.evidence,
        is_automatic=True,
    ),
    *map(_describe_contrast, CONTRAST_SUFFIXES),
    ImageOutput(
        "desc-tissue_dseg",
        "The tissue of each intracranial voxel. Its lesion label is the automatic mask",
        lambda result: result.tissue,
        get_rows=lambda _: _build_name_rows(TISSUE_NAMES),
        is_automatic=True,
    ),
    ImageOutput(
        "desc-intracranial_mask",
        "The intracranial space, cavities included",
        lambda result: result.intracranial_mask,
        {"Type": "Brain"},
    ),
    ImageOutput(
        "desc-coverage_mask",
        "The voxels that were examined",
        lambda result: result.coverage_mask,
        {"Type": "ROI"},
    ),
    ImageOutput(
        "desc-coverage_mask",
        "The brain voxels that were examined, on the template's grid",
        lambda result: result.template_coverage_mask,
        {"Type": "ROI"},
        is_template_space=True,
    ),
    ImageOutput(
        "desc-unexamined_mask",
        "The voxels that lesion loads and overlap maps leave out, on the template's grid",
        lambda result: to_nifti(result.template_unexamined_volume, MNI152),
        {"Type": "ROI"},
        is_template_space=True,
    ),
    TEMPLATE_MASK,
    AUTOMATIC_MASK,
    LABELS,
    CANDIDATES,
    ImageOutput(
        "desc-parts_dseg",
        "The cerebral and cerebellar hemispheres, and the brainstem",
        lambda result: result.parts,
        get_rows=lambda _: _build_name_rows(BRAIN_STRUCTURES),
    ),
    ImageOutput(
        "desc-pairs_dseg",
        "Symmetric supervoxels: a supervoxel and its mirror image share a label",
        lambda result: result.pairs,
        columns=PAIR_COLUMNS,
        get_rows=lambda result: [build_pair_row(pair) for pair in result.detection.pairs],
        is_invalidated_by_edit=True,
    ),
)


def serialize_results(
    paths: DerivativePaths,
    result: DetectionResult,
    automatic_result: DetectionResult | None,
    *other_serializers: Serializer,
) -> Contents:
    """Return the content of each file but the mask and its sidecar, computed in parallel threads.

    `automatic_result` is `result` unless the mask is edited, and None if the detection refused the scan.
    """
    space, template_to_scan = result.model.atlas.space, result.template_to_scan

    def serialize_output(output: ImageOutput) -> Contents:
        source = (automatic_result or result) if output.is_automatic else result
        if (image := output.get_image(source)) is None:
            return {}
        return output.serialize(paths, space, image, output.get_rows(source) if output.get_rows else None)

    serializers: list[Serializer] = [
        # First, because the writer finds the template's name of an interrupted run in these files' names.
        partial(serialize_transforms, paths, space, template_to_scan, result.image),
        *other_serializers,
        *(partial(serialize_output, output) for output in IMAGE_OUTPUTS),
    ]
    with ThreadPoolExecutor(get_thread_count()) as pool:
        parts = list(pool.map(lambda serializer: serializer(), serializers))
    return {path: content for part in parts for path, content in part.items()}


def serialize_transforms(
    paths: DerivativePaths, space: str, template_to_scan: Transform, image: SourceImage
) -> Contents:
    """Return the transforms to and from `space`, valid for the input's header as ITK and ANTs read it."""
    correction = image.itk_correction
    return {
        paths.get_transform_path("T1w", space): _serialize_transform(
            template_to_scan, output_correction=correction
        ),
        paths.get_transform_path(space, "T1w"): _serialize_transform(
            template_to_scan.inverse, input_correction=correction
        ),
    }


def _serialize_transform(transform: Transform, **corrections: Any) -> bytes:
    """Return the bytes of an ITK .h5 file, which ITK can write only to a disk."""
    with _HDF5_LOCK, TemporaryDirectory() as directory:
        path = Path(directory, "transform.h5")
        # On a full disk HDF5 prints pages of diagnostics, and raises nothing if only closing the file failed.
        is_written = False
        with _capture_stderr() as diagnostics, suppress(OSError):
            write_transform(transform, path, **corrections)
            is_written = True
        if not is_written or b"HDF5-DIAG" in diagnostics:
            raise OutputError(f"cannot write to the work directory, at {directory}: is its disk full?")
        return path.read_bytes()


@contextmanager
def _capture_stderr() -> Iterator[bytearray]:
    """Redirect the output of a C library. The buffer holds the start of it once the block has ended."""
    captured = bytearray()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    original_descriptor = os.dup(STDERR_DESCRIPTOR)
    os.dup2(writer, STDERR_DESCRIPTOR)
    os.close(writer)
    try:
        yield captured
    finally:
        os.dup2(original_descriptor, STDERR_DESCRIPTOR)
        os.close(original_descriptor)
        with os.fdopen(reader, "rb") as pipe:
            captured += pipe.read()
