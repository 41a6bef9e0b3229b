"""The trainer and its synthesis, on a coarse grid with the atlas as the only subject."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
lazy import torch

from nsaad_bids.networks.encoding import NetworkGrid
from nsaad_bids.networks.graph import build_unet
from nsaad_bids.networks.inference import load_pretrained_network, read_network
from tests.conftest import skip_or_fail
lazy from training import datasets, fields, lesions, prepare, synthesis, tasks, train


@pytest.fixture(autouse=True, scope="module")
def require_torch():
    if find_spec("torch") is None:
        skip_or_fail("needs torch: run `make torch`")
    yield
    # The trainer flushes subnormals, which is process-wide state that Hypothesis rejects.
    torch.set_flush_denormal(False)


@pytest.fixture(scope="module")
def synthesizer(require_torch, tmp_path_factory):
    directory, device = tmp_path_factory.mktemp("prepared"), torch.device("cpu")
    prepare.prepare_atlas(directory)
    torch.manual_seed(0)
    generator = fields.FieldGenerator(NetworkGrid((48, 64, 48), 3.5), device, 0)
    return synthesis.HeadSynthesizer(generator, datasets.load_priors(directory, device))


@pytest.mark.parametrize("name", ["localizer", "tissue"])
def test_torch_and_numpy_agree_on_shipped_network(name):
    network = load_pretrained_network(name)
    assert network.graph == tasks.TASKS[name].GRAPHS[name]
    module = train.GraphModule(network.graph)
    module.tensors.load_state_dict({key: torch.from_numpy(tensor) for key, tensor in network.tensors.items()})
    inputs = np.random.default_rng(0).random((16, 32, 48, len(network.tensors["stem"]) // 8), np.float32)
    expected = module(torch.from_numpy(inputs)[None])[0].detach().numpy()
    np.testing.assert_allclose(network.predict(inputs), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("function_name", "t1w_sign", "t2w_sign"),
    [
        ("simulate_chronic_stroke", -1, 1),
        ("simulate_lacune", -1, 1),
        ("simulate_infarct", -1, 1),
        ("simulate_tumor", -1, 1),
        ("simulate_resection", -1, 1),
        ("simulate_hemorrhage", 1, None),
    ],
)
def test_lesion_changes_each_contrast_as_expected_and_only_nearby(
    synthesizer, function_name, t1w_sign, t2w_sign
):
    generator, center_mm = synthesizer.fields, np.array([-28.0, -10, 34])
    healthy = synthesizer.generate_head(synthesizer.priors.atlas, generator.points_mm, 0)
    head, distance_mm = (
        replace(healthy, images=healthy.images.clone()),
        generator.compute_distance_mm(center_mm),
    )
    geometry = lesions.LesionGeometry(center_mm, 14, 14 - distance_mm)
    mask = getattr(lesions, function_name)(head, geometry, generator)
    change = head.images - healthy.images
    assert mask[distance_mm < 7].float().mean() > 0.7 and not mask[distance_mm > 28].any()
    assert t1w_sign * change[0][mask].mean() > 0.05
    assert t2w_sign is None or t2w_sign * change[2][mask].mean() > 0.05
    assert not change[:, distance_mm > 40].any()


def test_synthetic_lesions_lie_inside_the_skull(synthesizer):
    for _ in range(5):
        head = synthesizer.generate_head(synthesizer.priors.atlas, synthesizer.draw_template_points(1.0), 3)
        assert head.lesion.any() and torch.isfinite(head.images).all()
        assert not head.lesion[head.intracranial < 0.5].any()


def test_interrupted_training_resumes_and_exports_only_when_finished(synthesizer, tmp_path, monkeypatch):
    progress_values = []

    class NegationTask:
        GRAPHS = {"toy": build_unet(1, 1, [(8, 1, 0)], 4)}  # noqa: RUF012
        INITIAL_OUTPUT = 0.0
        interrupt_at = 0.52

        def __init__(self, *_):
            self.fields = synthesizer.fields

        def generate_example(self, progress, _):
            if progress > self.interrupt_at:
                raise KeyboardInterrupt
            progress_values.append(progress)
            return {"inputs": torch.randn(4, 4, 4, 1)}

        def draw_view(self, example, _):
            return example

        def compute_losses(self, batch, networks):
            return {"error": (networks["toy"](batch["inputs"]) + batch["inputs"]).square().mean()}

    monkeypatch.setitem(tasks.TASKS, "toy", NegationTask)
    arguments = ["toy", str(tmp_path), str(tmp_path), "--steps", "300"]
    with pytest.raises(KeyboardInterrupt):
        train.main(arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["toy.pt"]
    progress_values.clear()
    NegationTask.interrupt_at = 1
    train.main(arguments)
    assert min(value for value in progress_values if value) == 0.5
    inputs = np.random.default_rng(0).standard_normal((4, 4, 4, 1), np.float32)
    assert (
        np.corrcoef(read_network(tmp_path / "toy.npz").predict(inputs).ravel(), inputs.ravel())[0, 1] < -0.9
    )
