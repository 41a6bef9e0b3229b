"""Train a model with any method: select the registration target, prepare each control, and fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from nsaad_bids.errors import DatasetError, ModelError, ScanRefused
from nsaad_bids.imaging.filters import smooth_to_resolution
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.nifti import ImageSource, read_image
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.registry import METHODS, load_method
from nsaad_bids.model.config import ModelConfig, get_template_space
from nsaad_bids.model.conformal import validate_control_count
from nsaad_bids.model.manifest import Control, ExcludedControl
from nsaad_bids.model.model import Model, hash_array
from nsaad_bids.preprocessing.atlas import Atlas, load_builtin_atlas, load_template_atlas
from nsaad_bids.preprocessing.pipeline import align_scan

# Correlations inside the brain. ICBM 2009c passes both; a copy shifted by 2 mm or a brain mask does not.
MIN_MIRROR_CORRELATION = 0.99
MIN_ATLAS_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """One prepared control scan."""

    control: Control
    data: np.ndarray
    """The result of `prepare_control`. It may be memory-mapped, so methods read one sample at a time."""


def prepare_control(source: ImageSource, atlas: Atlas, config: ModelConfig) -> tuple[str, np.ndarray]:
    """Return the checksum of a control's voxels and the method's training array. Raises `ScanRefused`."""
    scan = read_image(source).volume
    aligned = align_scan(scan, atlas, config.engine)
    return hash_array(scan.data), load_method(config.method).prepare_control(aligned, atlas, config)


def fit_model(
    samples: Sequence[TrainingSample],
    atlas: Atlas,
    config: ModelConfig,
    excluded: Sequence[ExcludedControl] = (),
) -> Model:
    """Train a model on the distinct scans among `samples`.

    `excluded` lists the controls that could not be prepared. The model's ``left_out`` holds them, the
    duplicate scans and the method's own exclusions. Raises `ModelError` if too few subjects remain.
    """
    samples_by_checksum: dict[str, TrainingSample] = {}
    excluded = list(excluded)
    for sample in samples:
        original = samples_by_checksum.setdefault(sample.control.checksum, sample)
        if original is not sample:
            reason = f"it is a second copy of {original.control.name}"
            excluded.append(ExcludedControl(sample.control.name, reason))
    distinct_samples = list(samples_by_checksum.values())
    _validate_remaining_controls((sample.control for sample in distinct_samples), config, excluded)
    model = load_method(config.method).fit(distinct_samples, atlas, config)
    model = replace(model, left_out=(*excluded, *model.left_out))
    _validate_remaining_controls(model.controls, config, model.left_out)
    return model


def _validate_remaining_controls(
    controls: Iterable[Control], config: ModelConfig, excluded: Sequence[ExcludedControl]
) -> None:
    try:
        validate_control_count(len({control.subject_id for control in controls}), config.false_alarm_rate)
    except ModelError as error:
        lines = [f"  {control.name} was excluded: {control.reason}" for control in excluded]
        raise ModelError(
            "\n".join([f"with unusable and duplicate scans excluded, {error}", *lines])
        ) from error


@lru_cache(maxsize=1)
def select_atlas(method: str, template_path: Path | None) -> Atlas:
    """Return the atlas of a new model, with the user's template or the method's default as its target."""
    atlas = load_builtin_atlas()
    if template_path is not None:
        atlas = atlas.with_template(_read_template(template_path, atlas), get_template_space(template_path))
    elif not METHODS[method].registers_to_mean_head:
        atlas = load_template_atlas()
    # Quantize as serialization does, so that controls and patients are registered to identical targets.
    return Atlas.from_arrays(*atlas.to_arrays())


def _read_template(path: Path, atlas: Atlas) -> Volume:
    try:
        template = read_image(path).volume
    except ScanRefused as error:
        raise DatasetError(f"the template {path} cannot be used: {error}") from error
    resampled = resample(smooth_to_resolution(template, atlas.grid.spacing_mm[0]), atlas.grid).data
    with np.errstate(all="ignore"):
        correlations = np.corrcoef(
            [image[atlas.brain] for image in (resampled, flip_left_right(resampled), atlas.head)]
        )
    mirror_correlation, atlas_correlation = correlations[0, 1:]
    if not (mirror_correlation >= MIN_MIRROR_CORRELATION and atlas_correlation >= MIN_ATLAS_CORRELATION):
        raise DatasetError(
            f"{path} is not a T1w release of the symmetric ICBM 2009 template: its correlation is "
            f"{mirror_correlation:.2f} with its mirror image (minimum {MIN_MIRROR_CORRELATION}) and "
            f"{atlas_correlation:.2f} with the atlas (minimum {MIN_ATLAS_CORRELATION}). "
            "For masks in another template's space, use `summary --output-template`."
        )
    return template
