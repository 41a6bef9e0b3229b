"""The registry of registration backends, their common interface and the deformable stage's settings.

This module imports no numerical library, so that the argument parser can use it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nsaad_bids.extras import import_extra

if TYPE_CHECKING:
    from nsaad_bids.imaging.transforms import Transform
    from nsaad_bids.imaging.volume import Volume


@dataclass(frozen=True)
class DeformableConfig:
    """The multi-resolution settings of the deformable stage."""

    spacings_mm: tuple[float, ...] = (6.0, 4.0, 3.0)
    """The voxel size of each level, coarse to fine. The last is the spacing of the displacement field."""
    steps: tuple[int, ...] = (8, 8, 8)
    """The number of iterations at each level."""
    update_sigma_voxels: float = 1.25
    """Gaussian regularization of each update (fluid-like)."""
    field_sigma_voxels: float = 0.55
    """Gaussian regularization of the accumulated field (diffusion-like)."""
    fills_exterior: bool = True
    """Whether a head is registered to the atlas with its extracranial voxels as bright as WM. The skull's
    inner surface is then an edge, so the atlas is not fitted to the floor of a superficial cavity."""


class Engine(Protocol):
    """The functions of a backend's module. Each returns a transform from `fixed` space to `moving` space.

    `mask` is boolean, on the grid of `fixed`, and selects the voxels of the similarity metric. `initial` is
    an affine transform that aligns the images approximately.
    """

    def register_affine(self, fixed: Volume, moving: Volume, mask: Volume, initial: Transform) -> Transform:
        """Refine `initial` with 12 degrees of freedom."""

    def register_deformable(
        self, fixed: Volume, moving: Volume, mask: Volume, initial: Transform, config: DeformableConfig
    ) -> Transform:
        """Estimate a displacement field, and keep `initial` as the affine part."""


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """The capabilities of a backend. Other modules read these and never compare engine names."""

    module: str
    display_name: str
    extra: str | None = None
    """The optional dependency group that the module needs. None for the built-in backend."""
    additional_memory_mb: int = 0
    """Peak memory of a worker above that of the built-in backend."""


DEFAULT_ENGINE = "fast"
ENGINES = {
    "fast": EngineSpec(module="nsaad_bids.registration.fast", display_name="the built-in registration"),
    "elastix": EngineSpec(
        module="nsaad_bids.registration.elastix",
        display_name="elastix",
        extra="elastix",
        additional_memory_mb=1300,
    ),
    "ants": EngineSpec(module="nsaad_bids.registration.ants", display_name="ANTs", extra="ants"),
}


def load_engine(name: str) -> Engine:
    """Import the module of a registered backend. Raises `OptionError` if its extra is not installed."""
    return import_extra(ENGINES[name].module, ENGINES[name].extra)
