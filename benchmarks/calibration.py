"""Measure the false-alarm rate against the number of controls.

ixi-train is split at random many times. Each model scores the subjects that it was not trained on.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.datasets import list_scans
from benchmarks.harness import build_parser, get_store, print_table
from nsaad_bids.methods.calibrated import method as calibrated
from nsaad_bids.methods.calibrated.detector import Detector
from nsaad_bids.methods.training import TrainingSample, prepare_control
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.conformal import compute_conformal_p_value
from nsaad_bids.model.manifest import Control
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

CONTROL_COUNTS, FALSE_ALARM_RATES = (20, 40, 80), (0.05, 0.2)


def iter_held_out_p_values(
    samples: Sequence[TrainingSample], control_count: int, seed: int
) -> Iterator[float]:
    order = np.random.default_rng([control_count, seed]).permutation(len(samples))
    controls = [samples[index] for index in order[:control_count]]
    model = calibrated.fit(controls, load_builtin_atlas(), ModelConfig())
    detector = Detector.from_model(model)
    for index in order[control_count:]:
        score = float(detector.compute_anomaly_maps(samples[index].data).combined.max())
        yield compute_conformal_p_value(score, model.calibration)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--splits", type=int, default=8)
    options = parser.parse_args()
    samples = []
    for path in list_scans(get_store(options).get_dataset("ixi-train")):
        checksum, data = prepare_control(path, load_builtin_atlas(), ModelConfig())
        samples.append(TrainingSample(Control(path.name, path.name, checksum), data))
    rows = []
    for count in CONTROL_COUNTS:
        p_values = np.array(
            [list(iter_held_out_p_values(samples, count, seed)) for seed in range(options.splits)]
        )
        rows.append([count, *(f"{np.mean(p_values <= rate):.1%}" for rate in FALSE_ALARM_RATES)])
    print_table(["controls", *(f"flagged at {rate}" for rate in FALSE_ALARM_RATES)], rows)


if __name__ == "__main__":
    main()
