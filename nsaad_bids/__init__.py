"""Find lesions in one T1-weighted brain MRI, with no lesion labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nsaad_bids.version import __version__

if TYPE_CHECKING:
    from nsaad_bids.api import detect, load_model, save_model, train

__all__ = ["__version__", "detect", "load_model", "save_model", "train"]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nsaad_bids.execution.numba_cache import configure_numba_cache

    configure_numba_cache()
    return getattr(import_module("nsaad_bids.api"), name)
