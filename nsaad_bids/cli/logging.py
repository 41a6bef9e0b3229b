"""Log to the terminal and, with times and tracebacks, to a file in logs/."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nsaad_bids.files import translate_write_errors


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def log_to_terminal(verbosity: int) -> Iterator[None]:
    # An error in writing the log, as on a full disk, must not hide the message that reports the full disk.
    logging.raiseExceptions = False
    logging.getLogger("nsaad_bids").setLevel(logging.DEBUG)
    # Unless it finds a handler, nipype adds one that prints each step.
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    logging.getLogger("nipype").propagate = verbosity > 1
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.DEBUG if verbosity else logging.INFO)
    with _attach_handler(handler):
        yield


@contextmanager
def log_to_file(output_directory: Path, level: str) -> Iterator[None]:
    path = output_directory / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}_{level}_{os.urandom(3).hex()}.log"
    with translate_write_errors(output_directory):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
    handler.addFilter(lambda record: not getattr(record, "is_terminal_only", False))
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _attach_handler(handler):
        yield
