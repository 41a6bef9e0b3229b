"""The registry of detection methods, and the validation of options against their capabilities.

To add a method, write a module that satisfies `Method` and add one entry to `METHODS`. This module imports
no numerical library, so that the argument parser can use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nsaad_bids.errors import ModelError, OptionError
from nsaad_bids.extras import import_extra
from nsaad_bids.model.config import DEFAULT_FALSE_ALARM_RATE, REGISTRATIONS, ModelConfig
from nsaad_bids.model.conformal import validate_control_count
from nsaad_bids.registration.engines import DEFAULT_ENGINE, ENGINES

if TYPE_CHECKING:
    import numpy as np

    from nsaad_bids.methods.results import Detection
    from nsaad_bids.methods.training import TrainingSample
    from nsaad_bids.model.model import Model
    from nsaad_bids.preprocessing.atlas import Atlas
    from nsaad_bids.preprocessing.scan import AlignedScan


class Method(Protocol):
    """The functions of a method's module. Those that take a scan raise `ScanRefused` on unusable input."""

    def prepare_control(self, scan: AlignedScan, atlas: Atlas, config: ModelConfig) -> np.ndarray:
        """Reduce one control scan to the array that `fit` needs."""

    def fit(self, samples: Sequence[TrainingSample], atlas: Atlas, config: ModelConfig) -> Model:
        """Train a model on the prepared controls."""

    def detect(self, scan: AlignedScan, model: Model) -> Detection:
        """Detect lesions in one scan."""


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """The capabilities of a method. Other modules read these and never compare method names."""

    module: str
    display_name: str
    control_preparation: str
    """The method whose `prepare_control` this one uses. Methods that share it share cached controls."""
    extra: str | None = None
    """The optional dependency group that the module needs."""
    default_registration: str = "affine"
    has_p_values: bool = False
    """Whether scores are calibrated on the controls, so that a false-alarm rate applies."""
    percentiles: tuple[int, ...] = ()
    """The accepted values of ``--percentile``, the default first."""
    segments_mirror_pairs: bool = False
    """Whether a finding includes its mirror image, so that the method cannot tell the lesion's side."""
    registers_to_mean_head: bool = False
    """Whether the registration target is the atlas's mean head instead of the ICBM template."""


DEFAULT_METHOD = "calibrated"
METHODS = {
    "calibrated": MethodSpec(
        module="nsaad_bids.methods.calibrated.method",
        display_name="calibrated N-SAAD",
        control_preparation="calibrated",
        default_registration="deformable",
        has_p_values=True,
        registers_to_mean_head=True,
    ),
    "nsaad": MethodSpec(
        module="nsaad_bids.methods.published.nsaad",
        display_name="N-SAAD",
        control_preparation="nsaad",
        segments_mirror_pairs=True,
    ),
    "saad": MethodSpec(
        module="nsaad_bids.methods.published.saad",
        display_name="SAAD",
        control_preparation="nsaad",
        segments_mirror_pairs=True,
    ),
    "autoencoder": MethodSpec(
        module="nsaad_bids.methods.published.autoencoder",
        display_name="convolutional autoencoder",
        control_preparation="autoencoder",
        extra="autoencoder",
        percentiles=(85, 90),
    ),
}
PERCENTILES = tuple(sorted({percentile for spec in METHODS.values() for percentile in spec.percentiles}))


def load_method(name: str) -> Method:
    """Import the module of a registered method. Raises `OptionError` if its extra is not installed."""
    return import_extra(METHODS[name].module, METHODS[name].extra)


def build_model_config(
    method: str | None = None,
    registration: str | None = None,
    engine: str | None = None,
    false_alarm_rate: float | None = None,
    percentile: int | None = None,
) -> ModelConfig:
    """Validate the training options, and replace each None with the method's default."""
    method = method or DEFAULT_METHOD
    for option, value, choices in (
        ("method", method, METHODS),
        ("registration", registration, REGISTRATIONS),
        ("engine", engine, ENGINES),
        ("percentile", percentile, PERCENTILES),
    ):
        if value is not None and value not in choices:
            raise OptionError(f"the {option} must be one of {', '.join(map(str, choices))}, not {value}")
    spec = METHODS[method]
    if false_alarm_rate is not None and not spec.has_p_values:
        supported = " or ".join(name for name, other in METHODS.items() if other.has_p_values)
        raise OptionError(f"--false-alarm-rate is for the method {supported}, not for {method}")
    if false_alarm_rate is not None and not 0 < false_alarm_rate < 1:
        raise OptionError(
            f"--false-alarm-rate must be between 0 and 1, such as 0.05 for 5%, not {false_alarm_rate:g}"
        )
    if percentile is not None and percentile not in spec.percentiles:
        supported = " or ".join(name for name, other in METHODS.items() if percentile in other.percentiles)
        raise OptionError(f"--percentile is for the method {supported}, not for {method}")
    return ModelConfig(
        method=method,
        registration=registration or spec.default_registration,
        engine=engine or DEFAULT_ENGINE,
        false_alarm_rate=(false_alarm_rate or DEFAULT_FALSE_ALARM_RATE) if spec.has_p_values else None,
        percentile=(percentile or spec.percentiles[0]) if spec.percentiles else None,
    )


def resolve_false_alarm_rate(
    config: ModelConfig, subject_count: int, requested_rate: float | None
) -> float | None:
    """Return `requested_rate`, or the model's own rate if it is None.

    Raises `OptionError` if the method has no p-values, or `subject_count` controls cannot guarantee the rate.
    """
    if requested_rate is None:
        return config.false_alarm_rate
    build_model_config(config.method, false_alarm_rate=requested_rate)
    try:
        validate_control_count(subject_count, requested_rate)
    except ModelError as error:
        raise OptionError(str(error)) from error
    return requested_rate
