"""Give numba a writable cache directory. Without one, importing a cached kernel raises RuntimeError."""

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from numba.core import event

import nsaad_bids
from nsaad_bids.files import get_temporary_path, translate_write_errors

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "NUMBA_CACHE_DIR"


def configure_numba_cache(work_directory: Path | None = None) -> None:
    """If the default cache is read-only, as in a container, use a copy of it in ``work_directory``."""
    configured_cache = os.environ.get(CACHE_VARIABLE)
    default_cache = Path(configured_cache) if configured_cache else Path(nsaad_bids.__file__).parent
    with suppress(OSError):
        default_cache.mkdir(parents=True, exist_ok=True)
    if os.access(default_cache, os.W_OK):
        return
    # numba executes the cache's contents, so in the shared temporary directory it must be new and private.
    cache = (work_directory or Path(tempfile.mkdtemp())) / f"kernels-{nsaad_bids.__version__}-{os.getuid()}"
    if not os.access(cache, os.W_OK):
        with translate_write_errors(cache):
            _create_cache(cache, default_cache if configured_cache else None)
    os.environ[CACHE_VARIABLE] = str(cache)


def _create_cache(cache: Path, prebuilt_cache: Path | None) -> None:
    staging_directory = get_temporary_path(cache)
    staging_directory.mkdir(parents=True)
    # Not copytree, which would copy the read-only permissions too.
    for path in prebuilt_cache.rglob("*.nb?") if prebuilt_cache else ():
        (staging_directory / path.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(path, staging_directory / path.parent.name / path.name)
    try:
        staging_directory.rename(cache)
    except OSError:
        shutil.rmtree(staging_directory)
        # A concurrent job may have created it first.
        if not cache.is_dir():
            raise


def log_first_compilation() -> None:
    """Log one message on numba's first cache miss, to explain the delay."""

    class CompilationListener(event.Listener):
        has_logged = False

        def on_start(self, _: Any) -> None:
            if not self.has_logged:
                self.has_logged = True
                logger.info("Compiling the kernels. This takes up to 30 s, and later runs reuse them.")

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", CompilationListener())
