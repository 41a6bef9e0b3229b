"""Train one of the networks, on a CPU or a GPU. A rerun resumes from the checkpoint."""

import argparse
import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nsaad_bids.networks.graph import Graph, evaluate_graph
from training.tasks import TASKS, Example, Task

MUON_LEARNING_RATE, ADAM_LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.002, 0.02
# The learning rate's factor, by the fraction of the run.
SCHEDULE = ((0, 0.02, 0.3, 1), (0.02, 1, 1, 0))
CHECKPOINT_COUNT = 20
VALIDATION_BATCH_COUNT = 4
POOL_SIZE_PER_REUSE = 8


def _apply_conv3d(maps: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    kernels = matrix.reshape(3, 3, 3, maps.shape[-1], -1).permute(4, 3, 0, 1, 2)
    kernels = kernels.contiguous(memory_format=torch.channels_last_3d)
    return functional.conv3d(maps.permute(0, 4, 1, 2, 3), kernels, bias, padding=1).permute(0, 2, 3, 4, 1)


_BACKEND: dict[str, Callable[..., Any]] = {
    "conv": _apply_conv3d,
    "linear": lambda maps, matrix, bias: functional.linear(maps, matrix.T, bias),
    "relu": torch.relu,
    "add": torch.add,
}


class GraphModule(nn.Module):
    """A network graph with trainable tensors. Inputs have shape (batch, x, y, z, channels)."""

    def __init__(self, graph: Graph, initial_output: float = 0.0) -> None:
        super().__init__()
        self.graph, self.tensors = graph, nn.ParameterDict()
        for node in graph:
            if shape := node.get("shape"):
                gain = 0.1 if node["name"] == "head" else 0.7
                self.tensors[node["name"]] = nn.Parameter(torch.randn(shape) * gain / shape[0] ** 0.5)
                self.tensors[f"{node['name']}_bias"] = nn.Parameter(torch.zeros(shape[1]))
        nn.init.constant_(self.tensors["head_bias"], initial_output)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=inputs.is_cuda):
            outputs: Tensor = evaluate_graph(self.graph, dict(self.tensors), inputs, _BACKEND)
        return outputs.float()

    def export(self, path: Path) -> None:
        """Write the file that ``nsaad_bids.networks.inference`` reads."""
        tensors = {name: tensor.detach().cpu().half().numpy() for name, tensor in self.tensors.items()}
        np.savez_compressed(path, graph=json.dumps(self.graph), **tensors)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized by Newton-Schulz iterations (Jordan et al. 2024).

    torch's own implementation iterates in bfloat16, which takes most of a step's time on a CPU without it.
    """

    MOMENTUM = 0.9
    NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        linear, cubic, quintic = self.NEWTON_SCHULZ_COEFFICIENTS
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - self.MOMENTUM), self.MOMENTUM)
            is_tall = len(matrix) > matrix.shape[1]
            update = (update.T if is_tall else update) / (update.norm() + 1e-7)
            for _ in range(self.NEWTON_SCHULZ_STEPS):
                gram = update @ update.T
                update = torch.addmm(
                    update, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), update, beta=linear
                )
            # Rows are inputs, so a layer with more outputs than inputs needs a larger step.
            step_size = group["lr"] * max(1, matrix.shape[1] / len(matrix)) ** 0.5
            matrix.mul_(1 - group["lr"] * WEIGHT_DECAY).sub_(update.T if is_tall else update, alpha=step_size)


def build_optimizers(networks: nn.ModuleDict) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, and Adam for the biases and the layers at either end."""
    hidden: list[Tensor] = []
    others: list[Tensor] = []
    for name, tensor in networks.named_parameters():
        (others if name.endswith(("_bias", ".head", ".stem", ".skip")) else hidden).append(tensor)
    return [
        Muon(hidden, {"lr": MUON_LEARNING_RATE}),
        torch.optim.Adam(others, ADAM_LEARNING_RATE, betas=(0.9, 0.99)),
    ]


class BatchGenerator:
    """Draws views of recent examples. Synthesis dominates on a CPU, so each is used `reuse` times."""

    def __init__(self, task: Task, networks: dict[str, nn.Module], options: argparse.Namespace) -> None:
        self.task, self.networks, self.options = task, networks, options
        self.examples: deque[Example] = deque(maxlen=1 + POOL_SIZE_PER_REUSE * (options.reuse - 1))
        self.view_count = 0

    def generate_batch(self, progress: float) -> Example:
        views = []
        for _ in range(self.options.batch_size):
            if self.view_count % self.options.reuse == 0:
                self.examples.append(self.task.generate_example(progress, self.networks))
            self.view_count += 1
            example = self.examples[self.task.fields.rng.integers(len(self.examples))]
            views.append(self.task.draw_view(example, self.options.crop))
        return {name: torch.stack([view[name] for view in views]) for name in views[0]}


def train_networks(options: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(options.seed)
    # The tails of the Gaussian filters are denormal, which slows a CPU tenfold.
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    task: Task = TASKS[options.task](options.data_directory, device, options.seed)
    networks: dict[str, Any] = {
        name: GraphModule(graph, task.INITIAL_OUTPUT).to(device) for name, graph in task.GRAPHS.items()
    }
    modules = nn.ModuleDict(networks)
    optimizers = build_optimizers(modules)
    stateful: list[nn.Module | torch.optim.Optimizer] = [modules, *optimizers]
    # Synthetic examples that no step sees. Real scans are the benchmarks' job.
    validation_batches = BatchGenerator(task, networks, argparse.Namespace(**vars(options) | {"reuse": 1}))
    validation = [validation_batches.generate_batch(0) for _ in range(VALIDATION_BATCH_COUNT)]
    batches = BatchGenerator(task, networks, options)

    options.work_directory.mkdir(parents=True, exist_ok=True)
    checkpoint_path = options.work_directory / f"{options.task}.pt"
    step, progress = 0, 0.0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, device)
        step, progress = checkpoint["step"], checkpoint["progress"]
        task.fields.rng.bit_generator.state = checkpoint["rng"]
        for owner, state in zip(stateful, checkpoint["states"], strict=True):
            owner.load_state_dict(state)

    while progress < 1:
        start_time = time.monotonic()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * float(np.interp(progress, *SCHEDULE))
        losses = task.compute_losses(batches.generate_batch(progress), networks)
        torch.stack(list(losses.values())).sum().backward()
        for network in networks.values():
            nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        step, previous = step + 1, progress
        if options.minutes is None:
            progress = step / options.steps
        elif step > 1:  # The first step includes cuDNN's benchmarking.
            progress += (time.monotonic() - start_time) / (60 * options.minutes)
        if int(progress * CHECKPOINT_COUNT) > int(previous * CHECKPOINT_COUNT):
            with torch.no_grad():
                results = [task.compute_losses(batch, networks) for batch in validation]
            means = {
                name: round(float(np.mean([result[name].item() for result in results])), 4) for name in losses
            }
            print(f"{options.task}: {progress:.0%}, step {step}, validation losses {means}", flush=True)
            states = [owner.state_dict() for owner in stateful]
            state = {
                "step": step,
                "progress": progress,
                "rng": task.fields.rng.bit_generator.state,
                "states": states,
            }
            torch.save(state, checkpoint_path.with_suffix(".tmp"))
            checkpoint_path.with_suffix(".tmp").replace(checkpoint_path)
    for name, network in networks.items():
        network.export(options.work_directory / f"{name}.npz")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data_directory", type=Path, help="the output of training.prepare")
    parser.add_argument("work_directory", type=Path, help="receives the checkpoint and the finished weights")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--minutes", type=float, help="spread the schedule over this time instead of --steps")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--crop", type=int, help="train on cubes of this side, a multiple of 16; for a CPU")
    parser.add_argument("--reuse", type=int, default=1, help="views of each synthetic head; for a CPU")
    parser.add_argument("--seed", type=int, default=0)
    train_networks(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
