"""The path of each file in the output directory, and the locks that guard them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nsaad_bids.bids.entities import Scan, format_entities, remove_nifti_extension
from nsaad_bids.files import acquire_lock, remove_temporary_files, translate_write_errors

CONTROL_NOTES_DIRECTORY = "logs/controls"
SUPERSEDED_DIRECTORY = "superseded"
RATINGS_FILE = "summary_marks.tsv"
MASK_ENDING = "desc-anomaly_mask.nii.gz"
SIDECAR_ENDING = "desc-anomaly_mask.json"


@dataclass(frozen=True, eq=False)
class DerivativePaths:
    """The outputs of one scan. An ending is what follows the scan's entities in a file name."""

    output_directory: Path
    scan: Scan

    @cached_property
    def directory(self) -> Path:
        session = self.scan.entities.get("ses")
        return self.output_directory.joinpath(self.scan.subject, f"ses-{session}" if session else "", "anat")

    def get_native_path(self, ending: str) -> Path:
        return self.directory / f"{self.scan.name}_{ending}"

    def get_template_path(self, space: str, ending: str) -> Path:
        """``res-template`` distinguishes the file from the native one of an input that has a space itself."""
        entities = {key: value for key, value in self.scan.entities.items() if key not in ("space", "res")}
        entities["space"] = space
        if "space" in self.scan.entities:
            entities["res"] = "template"
        return self.directory / f"{format_entities(entities)}_{ending}"

    def get_transform_path(self, source: str, target: str) -> Path:
        return self.get_native_path(f"from-{source}_to-{target}_mode-image_xfm.h5")

    def get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.output_directory).as_posix()

    @property
    def mask(self) -> Path:
        """The edited mask if there is one, and otherwise a copy of the automatic mask."""
        return self.get_native_path(MASK_ENDING)

    @property
    def automatic_mask(self) -> Path:
        return self.get_native_path("desc-automatic_mask.nii.gz")

    @property
    def labels(self) -> Path:
        return self.get_native_path("desc-anomaly_dseg.nii.gz")

    @property
    def candidates(self) -> Path:
        return self.get_native_path("desc-candidates_dseg.nii.gz")

    @property
    def sidecar(self) -> Path:
        return self.get_native_path(SIDECAR_ENDING)

    @property
    def page(self) -> Path:
        return self.output_directory / f"{self.scan.subject}.html"

    @property
    def page_fingerprint(self) -> Path:
        """Holds the hash of what the subject's page was rendered from."""
        return self.figures.with_name(f"{self.scan.subject}_page.txt")

    @property
    def figures(self) -> Path:
        """The data that this scan's section of the subject page is rendered from."""
        return self.output_directory / self.scan.subject / "figures" / f"{self.scan.name}_figures.json"

    @property
    def digest(self) -> Path:
        return self.figures.with_name(f"{self.scan.name}_digest.json")

    @property
    def control_note(self) -> Path:
        """Exists when the scan has no outputs because the model was trained on it."""
        return self.output_directory / CONTROL_NOTES_DIRECTORY / f"{self.scan.name}.json"

    @property
    def lock(self) -> Path:
        """Guards all files of the subject, whose scans share a page."""
        return get_lock_path(self.output_directory, self.scan.subject)


def get_lock_path(output_directory: Path, name: str) -> Path:
    """Locks are acquired in this order: group or summary, a subject, ratings, dataset."""
    return output_directory / "logs" / "locks" / name


@contextmanager
def lock_subject(paths: DerivativePaths) -> Iterator[None]:
    """Hold this while writing any file of the subject, since it removes the temporary files that it finds."""
    with acquire_lock(paths.lock), translate_write_errors(paths.directory):
        for directory in (paths.directory, paths.figures.parent):
            remove_temporary_files(directory)
        yield


def get_sidecar_path(image: Path, extension: str = ".json") -> Path:
    return image.with_name(remove_nifti_extension(image.name) + extension)


def get_sidecar_paths(image: Path, *, is_template_space: bool) -> list[Path]:
    """Return the image's sidecar and, for a template-space mask, a copy without the ``sub`` entity.

    The native mask's sidecar also applies to the template-space mask, by the inheritance principle. pybids
    gives priority to the name that sorts first, which is the native one unless this copy exists.
    """
    sidecar = get_sidecar_path(image)
    has_copy = is_template_space and sidecar.name.endswith("_mask.json")
    return [sidecar, sidecar.with_name(sidecar.name.partition("_")[2])] if has_copy else [sidecar]
