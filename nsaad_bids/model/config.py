"""The options that a model is trained with. No numerical library is imported, so the parser can use them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nsaad_bids.errors import OptionError
from nsaad_bids.registration.engines import DEFAULT_ENGINE, DeformableConfig

REGISTRATIONS = ("affine", "deformable")
DEFAULT_FALSE_ALARM_RATE = 0.05


@dataclass(frozen=True)
class ModelConfig:
    """Training options. `methods.registry.build_model_config` validates a user's and fills in defaults."""

    method: str = "calibrated"
    registration: str = "deformable"
    engine: str = DEFAULT_ENGINE
    false_alarm_rate: float | None = DEFAULT_FALSE_ALARM_RATE
    """The family-wise error rate, unless a run overrides it. None for a method without p-values."""
    percentile: int | None = None
    """The percentile of the reconstruction error that is the threshold, for a method that has one."""
    deformable_config: DeformableConfig = field(default_factory=DeformableConfig)

    @property
    def deformation(self) -> DeformableConfig | None:
        """The settings of the deformable stage, or None if the registration is affine."""
        return self.deformable_config if self.registration == "deformable" else None


def serialize_config(config: ModelConfig) -> dict[str, Any]:
    """Return the ``recipe`` object of model.json."""
    return {
        "method": config.method,
        "registration": config.registration,
        "engine": config.engine,
        "false_alarm_rate": config.false_alarm_rate,
        "percentile": config.percentile,
        "schedule": {
            "spacings_mm": list(config.deformable_config.spacings_mm),
            "steps": list(config.deformable_config.steps),
            "update_sigma_voxels": config.deformable_config.update_sigma_voxels,
            "field_sigma_voxels": config.deformable_config.field_sigma_voxels,
        },
    }


def parse_config(recipe: dict[str, Any]) -> ModelConfig:
    """Invert `serialize_config`."""
    schedule = recipe["schedule"]
    return ModelConfig(
        method=recipe["method"],
        registration=recipe["registration"],
        engine=recipe["engine"],
        false_alarm_rate=recipe["false_alarm_rate"],
        percentile=recipe["percentile"],
        deformable_config=DeformableConfig(
            spacings_mm=tuple(schedule["spacings_mm"]),
            steps=tuple(schedule["steps"]),
            update_sigma_voxels=schedule["update_sigma_voxels"],
            field_sigma_voxels=schedule["field_sigma_voxels"],
        ),
    )


def get_template_space(template_path: Path) -> str:
    """Return the value of the file name's ``tpl-`` entity. Raises `OptionError` if it has none."""
    match = re.search(r"(?:^|_)tpl-([A-Za-z0-9]+)(?:_|$)", template_path.name.partition(".")[0])
    if match is None:
        raise OptionError(
            f"{template_path.name} needs a tpl- entity, which names the output space, "
            "as in tpl-MNI152NLin2009cSym_T1w.nii.gz"
        )
    return match[1]
