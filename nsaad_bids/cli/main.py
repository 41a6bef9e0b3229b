"""The ``nsaad`` command, and the one place where errors become messages and exit statuses."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from nsaad_bids import errors
from nsaad_bids.cli.logging import log_to_file, log_to_terminal
from nsaad_bids.cli.parser import build_parser
from nsaad_bids.execution.resources import limit_blas_threads
from nsaad_bids.version import __version__
lazy from nsaad_bids.cli.options import build_settings
lazy from nsaad_bids.workflows.levels import run_level

logger = logging.getLogger(__name__)

UNFINISHED_SCANS_STATUS = 65
EXIT_STATUSES: dict[type, int] = {
    errors.OptionError: 2,
    errors.DatasetError: 16,
    errors.ModelError: 16,
    errors.NoScansError: 18,
    errors.ScanFailed: 16,
    errors.ScanRefused: UNFINISHED_SCANS_STATUS,
    errors.OutputError: 73,
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    limit_blas_threads()
    with ExitStack() as logs:
        logs.enter_context(log_to_terminal(options.verbose))
        try:
            settings = build_settings(options)
            if not settings.dry_run:
                logs.enter_context(log_to_file(settings.output_directory, settings.level))
            logger.debug("nsaad-bids %s, %s", __version__, settings)
            return UNFINISHED_SCANS_STATUS if run_level(settings) else 0
        except (errors.NsaadError, OSError) as error:
            logger.debug("The error's origin:", exc_info=True)
            logger.error("nsaad: error: %s", error)
            return _get_exit_status(error, options.out_dir)
        except KeyboardInterrupt:
            logger.error("Interrupted. The same command resumes from here.")
            return 128 + signal.SIGINT


def _get_exit_status(error: Exception, output_directory: Path) -> int:
    if not isinstance(error, OSError):
        return next(status for kind, status in EXIT_STATUSES.items() if isinstance(error, kind))
    # Such as a directory that this user may not enter.
    is_in_output = (
        Path(error.filename or output_directory).resolve().is_relative_to(output_directory.resolve())
    )
    return EXIT_STATUSES[errors.OutputError if is_in_output else errors.DatasetError]
