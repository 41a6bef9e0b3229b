"""A trained model, in memory."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nsaad_bids.files import hash_json
from nsaad_bids.model.config import ModelConfig, serialize_config
from nsaad_bids.model.description import DetectorDescription, NamedTensors
from nsaad_bids.model.manifest import Control, ExcludedControl
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.registration.engines import DeformableConfig
from nsaad_bids.version import PIPELINE_VERSION


@dataclass(frozen=True, eq=False)
class Model:
    """Everything that detection needs: options, registration target, learned parameters and calibration."""

    config: ModelConfig
    atlas: Atlas
    arrays: Mapping[str, np.ndarray]
    """The method's learned parameters. Reports display ``normal_asymmetry`` and ``supervoxels``, both on the
    atlas grid, if the method has them."""
    controls: tuple[Control, ...]
    left_out: tuple[ExcludedControl, ...] = ()
    detector: DetectorDescription | None = None
    """None for a method whose detector is fixed by its publication."""
    network_tensors: Mapping[str, NamedTensors] = field(default_factory=dict)
    """For each network of `detector`. The calibration is valid for these weights only."""
    pipeline_version: int = PIPELINE_VERSION
    """Of the pipeline that scored the controls."""

    @property
    def deformation(self) -> DeformableConfig | None:
        """The deformable stage that registered the controls, since their statistics hold for no other."""
        deformation = self.config.deformation
        if deformation and self.pipeline_version == 1:
            return replace(deformation, fills_exterior=False)
        return deformation

    @cached_property
    def calibration(self) -> tuple[float, ...]:
        """Each control subject's maximum score, in ascending order. Empty for a method without p-values."""
        max_scores: dict[str, float] = {}
        for control in self.controls:
            if control.score is not None:
                previous_score = max_scores.get(control.subject_id, -np.inf)
                max_scores[control.subject_id] = max(control.score, previous_score)
        return tuple(sorted(max_scores.values()))

    @cached_property
    def id(self) -> str:
        """A hash of everything that affects results, except the false-alarm rate."""
        atlas_metadata, atlas_arrays = self.atlas.to_arrays()
        array_hashes = [
            hash_arrays(arrays) for arrays in (atlas_arrays, self.arrays, *self.network_tensors.values())
        ]
        config = serialize_config(replace(self.config, false_alarm_rate=None))
        return hash_json([config, atlas_metadata, self.detector, self.calibration, array_hashes])

    def with_known_id(self, known_id: str) -> Model:
        """Set `id` without hashing the arrays. A copy made with `dataclasses.replace` recomputes it."""
        vars(self)["id"] = known_id
        return self

    def with_false_alarm_rate(self, false_alarm_rate: float | None) -> Model:
        """Return the same model, with the same id, at another false-alarm rate."""
        config = replace(self.config, false_alarm_rate=false_alarm_rate)
        return replace(self, config=config).with_known_id(self.id)


def hash_array(array: np.ndarray) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the array's bytes."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]


def hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a hash of the arrays and their names, independent of their order."""
    return hash_json({name: hash_array(array) for name, array in arrays.items()})
