"""Detection and training from Python, without BIDS, through the same code as the command line.

BLAS is limited to one thread, as it is there, so that results do not depend on the number of cores.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from threadpoolctl import threadpool_limits

from nsaad_bids.errors import OptionError, ScanRefused
from nsaad_bids.imaging.nifti import ImageSource, read_image
from nsaad_bids.methods.detection import DetectionResult, detect_lesions
from nsaad_bids.methods.registry import build_model_config, resolve_false_alarm_rate
from nsaad_bids.methods.training import TrainingSample, fit_model, prepare_control, select_atlas
from nsaad_bids.model.conformal import validate_control_count
from nsaad_bids.model.manifest import BUILTIN_MODEL, Control, ExcludedControl
from nsaad_bids.model.model import Model, hash_array
from nsaad_bids.model.serialization import load_model, save_model

__all__ = ["detect", "load_model", "save_model", "train"]


@threadpool_limits.wrap(1, "blas")
def detect(
    image_or_path: ImageSource,
    model: Model | str | Path | None = None,
    *,
    false_alarm_rate: float | None = None,
    edited: ImageSource | None = None,
    flair: ImageSource | None = None,
) -> DetectionResult:
    """Detect the lesions in one T1-weighted scan.

    Parameters
    ----------
    image_or_path : str, Path or nibabel image
        A 3D scan of a whole head or a skull-stripped brain, in NIfTI or another nibabel format such as MGZ.
    model : Model, str or Path, optional
        A model or its directory. The default is the built-in model.
    false_alarm_rate : float, optional
        The family-wise error rate: the fraction of healthy scans with any finding. The default is the
        model's.
    edited : str, Path or nibabel image, optional
        A manual mask on the scan's grid, which replaces the detection.
    flair : str, Path or nibabel image, optional
        The subject's FLAIR, on any grid, which refines the default method's mask. An unusable one is
        named in the quality warnings.

    Returns
    -------
    DetectionResult
        Its p-values are None if the scan is one of the model's controls.

    Raises
    ------
    ScanRefused
        If the scan or the mask is unusable or fails quality control.
    ScanFailed
        After a read error or a crash of the registration backend.
    """
    if not isinstance(model, Model):
        model = _load_builtin_model() if model is None else load_model(model)
    if false_alarm_rate is not None:
        model = model.with_false_alarm_rate(
            resolve_false_alarm_rate(model.config, len(model.calibration), false_alarm_rate)
        )
    image = read_image(image_or_path)
    result = detect_lesions(image, model, edited, None if flair is None else {"FLAIR": flair})
    if hash_array(image.volume.data) in {control.checksum for control in model.controls}:
        return _remove_p_values(result)
    return result


def _remove_p_values(result: DetectionResult) -> DetectionResult:
    """Remove the p-values of a training scan, which is not exchangeable with the held-out controls."""
    findings = tuple(replace(finding, p_value=None) for finding in result.detection.findings)
    candidates = tuple(replace(finding, p_value=None) for finding in result.detection.candidates)
    detection = replace(result.detection, findings=findings, candidates=candidates, p_value=None)
    return replace(result, detection=detection)


@cache
def _load_builtin_model() -> Model:
    return load_model(BUILTIN_MODEL)


@threadpool_limits.wrap(1, "blas")
def train(
    images: Iterable[ImageSource],
    *,
    people: Sequence[str] | None = None,
    method: str | None = None,
    registration: str | None = None,
    engine: str | None = None,
    template: str | Path | None = None,
    false_alarm_rate: float | None = None,
    percentile: int | None = None,
) -> Model:
    """Train a model on T1-weighted scans of healthy subjects.

    Parameters
    ----------
    images : iterable of str, Path or nibabel image
    people : sequence of str, optional
        The subject of each image. By default every image is a different subject.
    method, registration, engine, template, false_alarm_rate, percentile : optional
        As the group level's options of the same names.

    Returns
    -------
    Model
        ``model.left_out`` lists the excluded scans, each with its reason.

    Raises
    ------
    OptionError
        If the options are inconsistent.
    ModelError
        If too few usable subjects remain for the false-alarm rate.
    ScanFailed
        After a read error or a crash of the registration backend.
    """
    config = build_model_config(method, registration, engine, false_alarm_rate, percentile)
    sources = list(images)
    subject_ids = [str(subject) for subject in (range(len(sources)) if people is None else people)]
    if len(subject_ids) != len(sources):
        raise OptionError(f"there are {len(sources)} images, but `people` has {len(subject_ids)} names")
    validate_control_count(len(set(subject_ids)), config.false_alarm_rate)
    atlas = select_atlas(config.method, Path(template) if template else None)
    samples, excluded = [], []
    for position, (source, subject_id) in enumerate(zip(sources, subject_ids, strict=True), start=1):
        # The name includes the position, since files in different directories often have the same name.
        name = f"{position}: {Path(source).name}" if isinstance(source, str | Path) else f"image {position}"
        try:
            checksum, data = prepare_control(source, atlas, config)
            samples.append(TrainingSample(Control(name, subject_id, checksum), data))
        except ScanRefused as error:
            excluded.append(ExcludedControl(name, str(error)))
    return fit_model(samples, atlas, config, excluded)
