"""Import a module that may need an optional dependency group (an extra)."""

from importlib import import_module
from types import ModuleType

from nsaad_bids.errors import OptionError


def import_extra(module: str, extra: str | None) -> ModuleType:
    """Import `module`. If a dependency is missing, raise `OptionError` naming `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise OptionError(
            f"this needs the `{extra}` extra ({error.name} is not installed). "
            f'In a clone of nsaad-bids, run: pip install ".[{extra}]"'
        ) from error
