"""ANTs' affine and SyN registrations, with ANTsPy's default metric and smoothing.

ANTsPy has no build past Python 3.13, so it runs in a separate virtual environment inside this one.
"""

import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nsaad_bids.errors import OptionError, ScanFailed
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.registration.engines import DeformableConfig
from nsaad_bids.registration.resampled_pair import ResampledPair, resample_pair

logger = logging.getLogger(__name__)

ENVIRONMENT = Path(sys.prefix) / "ants"
PYTHON = ENVIRONMENT / "bin" / "python"
PROGRAM = Path(__file__).with_name("ants_program.py")
SPACING_MM = 2.0

if not any(ENVIRONMENT.glob("lib/*/site-packages/ants")):
    raise OptionError(
        "the `ants` engine needs ANTsPy, in a Python of its own. With any Python from 3.11 to 3.13, run: "
        f"python3.13 -m venv {shlex.quote(str(ENVIRONMENT))} && "
        f"{shlex.quote(str(PYTHON))} -m pip install antspyx"
    )


def register_affine(fixed: Volume, moving: Volume, mask: Volume, initial: Transform) -> Transform:
    pair = resample_pair(fixed, moving, mask, initial, SPACING_MM)
    return pair.compose_affine(_run_ants(pair, "Affine"))


def register_deformable(
    fixed: Volume, moving: Volume, mask: Volume, initial: Transform, config: DeformableConfig
) -> Transform:
    pair = resample_pair(fixed, moving, mask, initial, SPACING_MM)
    return pair.compose_displacement(_run_ants(pair, "SyNOnly"), config.spacings_mm[-1])


def _run_ants(pair: ResampledPair, transform_type: str) -> np.ndarray:
    with TemporaryDirectory() as directory:
        np.savez(
            Path(directory, "inputs.npz"),
            fixed=pair.fixed.data.astype(np.float32),
            moving=pair.moving.data.astype(np.float32),
            mask=pair.mask.data.astype(np.float32),
            origin=pair.fixed.affine[:3, 3],
            spacing=pair.fixed.grid.spacing_mm,
        )
        # ANTsPy imports matplotlib, which would write a cache into the user's home.
        environment = os.environ | {"MPLCONFIGDIR": directory, "TMPDIR": directory}
        process = subprocess.run(
            [PYTHON, "-I", PROGRAM, directory, transform_type],
            env=environment,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            # The output may contain private paths, so only the log file gets it.
            logger.debug("%s", process.stderr)
            raise ScanFailed(f"the registration failed: ANTs exited with status {process.returncode}")
        return np.load(Path(directory, "output.npy"))
