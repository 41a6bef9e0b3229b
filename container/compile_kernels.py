"""Fill an empty NUMBA_CACHE_DIR with every kernel, so that the container compiles nothing when it runs."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
from numba.core.dispatcher import Dispatcher

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.imaging.nifti import to_nifti
from nsaad_bids.normative.symmisf import run_symmisf, sample_grid_seeds
from nsaad_bids.registration.rigid import register_rigid

model = nsaad_bids.train(
    [to_nifti(generate_synthetic_head(seed)[0]) for seed in range(3)], false_alarm_rate=0.5
)
nsaad_bids.detect(to_nifti(generate_synthetic_head(3, lesion=Lesion((-34, -12, 22), 15))[0]), model)
head = generate_synthetic_head(0)[0]
register_rigid(head, head, head.with_data(head.data > head.data.mean()))
cube = np.ones((8, 8, 8), bool)
run_symmisf(np.zeros((2, *cube.shape), np.float32), cube, sample_grid_seeds(cube, 2), max_iterations=2)

package = Path(nsaad_bids.__file__).parent
modules = [
    import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    for path in package.rglob("*.py")
    if "@jit_kernel" in path.read_text("utf-8")
]
uncompiled_names = {
    name
    for module in modules
    for name, value in vars(module).items()
    if isinstance(value, Dispatcher) and value.stats.cache_path and not value.signatures
}
if uncompiled_names:
    sys.exit(f"Nothing in {__file__} calls these kernels: {', '.join(sorted(uncompiled_names))}")
