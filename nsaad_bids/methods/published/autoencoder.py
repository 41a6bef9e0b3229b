"""The paper's baseline: threshold the reconstruction error of a 2D convolutional autoencoder, in JAX."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam
from scipy import ndimage

from nsaad_bids.imaging.transforms import resample, resample_mask
from nsaad_bids.imaging.volume import Grid, Volume, get_bounding_box
from nsaad_bids.methods.published.hemispheres import get_cerebrum
from nsaad_bids.methods.published.intensity import INTENSITY_COUNT, quantize_intensities
from nsaad_bids.methods.published.preprocessing import StandardizedScan, standardize_control, standardize_scan
from nsaad_bids.methods.results import Detection, compute_finding_properties
from nsaad_bids.methods.training import TrainingSample
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.model import Model
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.scan import AlignedScan, warp_structures

SLICE_PIXELS = 256
# Adjacent slices are nearly identical, so only every n-th slice of a control is kept.
CONTROL_SLICE_STEP = 5
# The receptive field is about 50 pixels, so patches train the network as well as slices, and faster.
PATCH_PIXELS = 64
BATCH_SIZE = 8
# About a minute on one core, whatever the number of controls.
TRAINING_STEPS = 8000
# A tenth of the brain is flagged, in thousands of components. All but the largest share one finding.
MAX_FINDINGS = 20


CHANNELS = (1, 16, 8, 8, 8, 8, 16, 1)
"""Three convolutions that each pool, three that each upsample, and one output layer."""
LAYER_COUNT = len(CHANNELS) - 1
POOLING_COUNT = 3
# Adam's default.
LEARNING_RATE = 1e-3

Weights = Sequence[tuple[Any, Any]]
"""Each layer's kernels (3, 3, in, out) and biases (out,)."""


def prepare_control(scan: AlignedScan, atlas: Atlas, config: ModelConfig) -> np.ndarray:
    """Return a sample of the control's axial slices, with shape (n, 256, 256)."""
    control = standardize_control(scan, atlas, config.engine, config.deformation)
    return _get_axial_slices(_extract_hemispheres(control))[::CONTROL_SLICE_STEP].astype(np.float16)


def fit(samples: Sequence[TrainingSample], atlas: Atlas, config: ModelConfig) -> Model:
    """Train the autoencoder, and set the threshold at `config.percentile` of the controls' errors."""
    rng = np.random.default_rng(0)
    weights = train_autoencoder(_iter_batches(samples, rng), rng)
    counts = np.zeros(INTENSITY_COUNT)
    for sample in samples:
        errors = _compute_slice_errors(weights, sample.data)[sample.data > 0]
        counts += np.bincount(quantize_intensities(errors * (INTENSITY_COUNT - 1)), minlength=INTENSITY_COUNT)
    assert config.percentile is not None
    fraction = config.percentile / 100
    arrays = {
        "threshold": np.searchsorted(np.cumsum(counts), [fraction * counts.sum()]) / (INTENSITY_COUNT - 1)
    }
    for layer, (kernels, biases) in enumerate(weights):
        arrays |= {f"kernels_{layer}": kernels, f"biases_{layer}": biases}
    return Model(config, atlas, arrays, tuple(sample.control for sample in samples))


def detect(scan: AlignedScan, model: Model) -> Detection:
    patient = standardize_scan(scan, model.atlas, model.config.engine, model.deformation)
    preprocessed, hemispheres = patient.preprocessed, _extract_hemispheres(patient)
    weights = [
        (model.arrays[f"kernels_{layer}"], model.arrays[f"biases_{layer}"]) for layer in range(LAYER_COUNT)
    ]
    errors = np.moveaxis(_compute_slice_errors(weights, _get_axial_slices(hemispheres)), 0, -1) * (
        hemispheres.data > 0
    )
    anomaly_map = resample(
        hemispheres.with_data(errors),
        preprocessed.native.grid,
        preprocessed.template_to_scan.inverse,
        nearest=True,
    )
    anomaly_map = anomaly_map.with_data(anomaly_map.data * preprocessed.intracranial_mask.data)
    labels, scores = _label_findings(anomaly_map, anomaly_map.data > model.arrays["threshold"][0])
    return Detection(
        preprocessed=preprocessed,
        findings=compute_finding_properties(labels, scores, [None] * len(scores), preprocessed, model.atlas),
        candidates=(),
        cluster_labels=labels,
        anomaly_map=anomaly_map,
        structures=warp_structures(preprocessed, model.atlas),
        pair_labels=None,
        pairs=(),
        score=float(anomaly_map.data.max()),
        p_value=None,
    )


def _extract_hemispheres(scan: StandardizedScan) -> Volume:
    """Return the hemispheres in template space, in 0..1, stretched to fill 256 x 256 axial slices."""
    cerebrum = get_cerebrum(scan.atlas)
    image, valid_mask = scan.warp_to_template()
    box = cerebrum.grid.crop(get_bounding_box(cerebrum.mask))
    stretch = (np.array(box.shape[:2]) - 1) / (SLICE_PIXELS - 1)
    grid = Grid((SLICE_PIXELS, SLICE_PIXELS, box.shape[2]), box.affine @ np.diag([*stretch, 1, 1]))
    slice_mask = resample_mask(cerebrum.to_volume(cerebrum.mask & valid_mask), grid)
    return slice_mask.with_data(
        resample(cerebrum.to_volume(image), grid).data * slice_mask.data / (INTENSITY_COUNT - 1)
    )


def _get_axial_slices(volume: Volume) -> np.ndarray:
    return np.moveaxis(volume.data, -1, 0)


def _compute_slice_errors(weights: Weights, slices: np.ndarray) -> np.ndarray:
    """Process one slice at a time, which bounds the memory and compiles the network once."""
    return np.concatenate(
        [
            compute_reconstruction_errors(weights, axial_slice[None].astype(np.float32))
            for axial_slice in slices
        ]
    )


def _iter_batches(samples: Sequence[TrainingSample], rng: np.random.Generator) -> Iterator[np.ndarray]:
    def sample_patch() -> np.ndarray:
        slices = samples[int(rng.integers(len(samples)))].data
        x, y = rng.integers(SLICE_PIXELS - PATCH_PIXELS + 1, size=2)
        return slices[rng.integers(len(slices)), x : x + PATCH_PIXELS, y : y + PATCH_PIXELS]

    for _ in range(TRAINING_STEPS):
        yield np.array([sample_patch() for _ in range(BATCH_SIZE)], np.float32)


def _label_findings(anomaly_map: Volume, is_abnormal: np.ndarray) -> tuple[Volume, list[float]]:
    """Label the abnormal components by descending score, which is the error integrated over ml."""
    components, component_count = ndimage.label(is_abnormal)
    sums = (
        np.bincount(components[is_abnormal] - 1, anomaly_map.data[is_abnormal], component_count)
        * anomaly_map.grid.voxel_ml
    )
    group = np.minimum(np.argsort(np.argsort(-sums)), MAX_FINDINGS - 1)
    scores = np.bincount(group, sums)
    label_lookup = np.append(0, np.argsort(np.argsort(-scores))[group] + 1).astype(np.uint16)
    return anomaly_map.with_data(label_lookup[components]), sorted(scores.tolist(), reverse=True)


def _apply_conv2d(maps: jax.Array, kernels: jax.Array, biases: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(maps, kernels, (1, 1), "SAME", dimension_numbers=layout) + biases


@jax.jit
def compute_reconstruction_errors(weights: Weights, images: Any) -> jax.Array:
    """Return the absolute error of each pixel, for images of shape (n, height, width) in 0..1."""
    maps = images[..., None]
    for layer in weights[:POOLING_COUNT]:
        maps = jax.nn.relu(_apply_conv2d(maps, *layer))
        batch_size, height, width, channels = maps.shape
        maps = maps.reshape(batch_size, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))
    for layer in weights[POOLING_COUNT:-1]:
        maps = jax.nn.relu(_apply_conv2d(maps, *layer)).repeat(2, axis=1).repeat(2, axis=2)
    return jnp.abs(jax.nn.sigmoid(_apply_conv2d(maps, *weights[-1]))[..., 0] - images)


def train_autoencoder(batches: Iterable[np.ndarray], rng: np.random.Generator) -> Weights:
    """Take one Adam step on the mean squared error of each batch, from He initialization."""
    initial_weights = [
        (rng.normal(0, np.sqrt(2 / (9 * inputs)), (3, 3, inputs, outputs)), np.zeros(outputs))
        for inputs, outputs in pairwise(CHANNELS)
    ]
    initialize, update, get_weights = adam(LEARNING_RATE)
    compute_gradients = jax.grad(
        lambda weights, images: jnp.mean(compute_reconstruction_errors(weights, images) ** 2)
    )
    step = jax.jit(
        lambda step_index, state, images: update(
            step_index, compute_gradients(get_weights(state), images), state
        )
    )
    state = initialize(jax.tree.map(jnp.float32, initial_weights))
    for step_index, batch in enumerate(batches):
        state = step(step_index, state, batch)
    return jax.tree.map(np.array, get_weights(state))
