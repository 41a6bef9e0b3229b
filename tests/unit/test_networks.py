import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nsaad_bids.imaging import threads
from nsaad_bids.methods.calibrated.detector import load_pretrained_detector
from nsaad_bids.networks.graph import depth_to_space, space_to_depth
from nsaad_bids.networks.inference import Network, apply_conv3d, load_pretrained_network


@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(1, 3), st.integers(0, 1000))
def test_conv3d_matches_scipy(shape, channel_count, seed):
    rng = np.random.default_rng(seed)
    maps = rng.random((*shape, channel_count), np.float32)
    kernels = rng.random((3, 3, 3, channel_count, 2), np.float32)
    actual = apply_conv3d(maps, kernels.reshape(-1, 2), np.zeros(2, np.float32))
    for output in range(2):
        expected = sum(
            ndimage.correlate(maps[..., channel], kernels[..., channel, output], mode="constant")
            for channel in range(channel_count)
        )
        np.testing.assert_allclose(actual[..., output], expected, rtol=1e-5)


@given(st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 3))
def test_depth_to_space_inverts_space_to_depth(half_shape, channel_count):
    shape = (*(2 * size for size in half_shape), channel_count)
    maps = np.arange(np.prod(shape)).reshape(shape)
    blocks = space_to_depth(maps)
    np.testing.assert_array_equal(blocks[0, 0, 0], maps[:2, :2, :2].ravel())
    np.testing.assert_array_equal(depth_to_space(blocks), maps)


@pytest.mark.parametrize("name", ["localizer", "tissue"])
def test_prediction_is_independent_of_thread_count(name, monkeypatch):
    network = load_pretrained_network(name)
    channel_count = next(node["shape"][0] for node in network.graph if "shape" in node) // 8
    inputs = np.random.default_rng(0).random((32, 16, 16, channel_count), np.float32)
    original, outputs = inputs.copy(), []
    for thread_count in (1, 3):
        monkeypatch.setattr(threads, "_threads", thread_count)
        outputs.append(network.predict(inputs))
    np.testing.assert_array_equal(*outputs)
    np.testing.assert_array_equal(inputs, original)


def test_pretrained_tensors_match_their_graphs():
    description, tensors = load_pretrained_detector()
    for name, network in description["networks"].items():
        shapes = {node["name"]: tuple(node["shape"]) for node in network["graph"] if "shape" in node}
        shapes |= {f"{layer}_bias": shape[1:] for layer, shape in shapes.items()}
        assert {key: tensor.shape for key, tensor in tensors[name].items()} == shapes


def test_unet_localizes_hypointense_patch():
    description, tensors = load_pretrained_detector()
    inputs = np.zeros((40, 32, 24, 4), np.float32)
    inputs[..., 2:] = 1.2, 1.5
    patch = np.s_[6:12, 17:23, 5:11]
    inputs[patch] = -3.3, 0, -1.6, 1.5
    inputs[..., 1] = inputs[::-1, ..., 0]
    is_lesion = Network(description["networks"]["unet"]["graph"], tensors["unet"]).predict(inputs)[..., 0] > 0
    assert is_lesion[patch].mean() > 0.8
    assert is_lesion[patch].sum() > 0.6 * is_lesion.sum()
