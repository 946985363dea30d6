"""The training loop."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch

from toolkit import networks
from toolkit.errors import ToolkitError
from toolkit.files import PathLike, staged
from toolkit.images.pairs import read_pairs
from toolkit.networks import checkpoint
from toolkit.networks.contract import Contract, describe
from toolkit.progress import Progress, silent
from toolkit.train.losses import DualDomainLoss
from toolkit.train.patches import PatchSampler
from toolkit.train.recipe import Recipe, read_recipe

CHECKPOINT = "model.safetensors"
LOG_STEPS = 100


def train_model(
    recipe: PathLike, data: PathLike, output: PathLike, *, progress: Progress = silent
) -> Path:
    """Train as the `recipe` file says on the pairs in `data`; return the checkpoint's path.

    The new folder `output` gets the checkpoint and `run.json`.
    """
    plan = read_recipe(Path(recipe))
    with staged(Path(output)) as run, torch.random.fork_rng(devices=[]):
        patients = read_pairs(Path(data), plan.exclude)
        torch.manual_seed(plan.seed)
        model = _untrained(plan)
        start = time.perf_counter()
        losses: list[float] = []
        for loss in _steps(model, PatchSampler(patients, plan), plan):
            losses.append(loss)
            progress(f"Training, loss {_mean(losses[-LOG_STEPS:]):.4f}", len(losses), plan.steps)
        record = {
            "version": 1,
            "recipe": plan,
            "slices": sum(len(patient.low) for patient in patients),
            "torch": str(torch.__version__),
            "seconds": round(time.perf_counter() - start),
            "loss": [_mean(losses[i : i + LOG_STEPS]) for i in range(0, plan.steps, LOG_STEPS)],
        }
        run.mkdir()
        checkpoint.save(model.network, model.spec, run / CHECKPOINT)
        (run / "run.json").write_bytes(msgspec.json.format(msgspec.json.encode(record)))
    return Path(output, CHECKPOINT)


def _untrained(recipe: Recipe) -> Contract:
    network = networks.build(recipe.network, recipe.arguments)
    spec = describe(
        network,
        recipe.network,
        arguments=recipe.arguments,
        range=recipe.range,
        normalize=recipe.normalize,
    )
    if spec.channels != 1:
        raise ToolkitError("CT pairs have one channel.\nRemove `channels` from the recipe.")
    if recipe.patch % spec.multiple or recipe.patch < spec.min_side:
        raise ToolkitError(
            f"{recipe.network} cannot train on patches of {recipe.patch}.\n"
            f"Set `patch` to a multiple of {spec.multiple}, at least {spec.min_side}."
        )
    return Contract(network, spec)


def _steps(model: Contract, sampler: PatchSampler, recipe: Recipe) -> Iterator[float]:
    network = model.network
    for parameter in (each for each in network.parameters() if each.ndim == 4):
        parameter.data = parameter.data.to(memory_format=torch.channels_last)
    criterion = DualDomainLoss(recipe.ssim_weight)
    optimizer = torch.optim.Adam(
        network.parameters(), recipe.learning_rate, (0.9, 0.99), fused=True
    )
    warm_up = math.ceil(recipe.steps / 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            min(1, (step + 1) / warm_up) * math.cos(math.pi / 2 * step / recipe.steps) ** 2
        ),
    )
    for step in range(recipe.steps):
        low, full = model.normalize(torch.from_numpy(sampler.batch()))
        with torch.autocast("cpu", torch.bfloat16, enabled=recipe.autocast == "bf16"):
            denoised = network(low)
        loss = criterion(denoised.float(), full)
        if not loss.isfinite():
            raise ToolkitError(
                f"The loss became {loss.item()} at step {step + 1}.\nLower `learning_rate`."
            )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
