"""The training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from toolkit.datasets.patients import Case, fingerprint
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike, owned_folder, refuse_existing
from toolkit.images.scan import discreet
from toolkit.networks.contract import Contract
from toolkit.train import run, setup
from toolkit.train.distributed import ProcessGroup, join
from toolkit.train.examples import Array, Examples, Teacher
from toolkit.train.losses import Loss
from toolkit.train.monitor import Monitor
from toolkit.train.optimizer import Updater
from toolkit.train.patches import PatchSampler
from toolkit.train.recipe import Recipe, read_recipe

LOG_STEPS = 100


def train_model(
    recipe: PathLike | Recipe,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    changes: dict[str, Any] | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> Path:
    """Train as `recipe` says; return the path of the checkpoint in the folder `output`.

    `recipe` is a file or the name of one of ours, and `changes` replace its keys. `data` is a file
    or folder, or two folders to pair: the noisy one first. An unfinished run in `output` resumes.
    """
    plan = recipe if isinstance(recipe, Recipe) else read_recipe(recipe, changes)
    folder = Path(output)
    with ExitStack() as stack:
        stack.enter_context(discreet())
        group = stack.enter_context(join(device))
        stack.enter_context(torch.random.fork_rng([group.device] if device == "cuda" else []))
        if plan.batch % group.world:
            raise ToolkitError(
                f"A batch of {plan.batch} cannot be shared among {group.world} processes.\n"
                "Set `batch` to a multiple of their number."
            )
        if group.rank == 0:
            if not (folder / run.STATE).exists():
                refuse_existing(folder / run.CHECKPOINT)
            stack.enter_context(
                owned_folder(folder, [run.STATE, run.CHECKPOINT], scratch=run.SCRATCH)
            )
        training, validation = setup.split(data, plan)
        torch.manual_seed(plan.seed)
        trainer = _Trainer(plan, training, group, stack.enter_context(setup.teacher(plan, device)))
        saved = group.broadcast(run.load_state(folder, trainer.record) if group.rank == 0 else None)
        if saved is not None:
            trainer.resume(*saved)
        if group.rank == 0:
            monitor = Monitor(
                validation, trainer.examples, folder / run.CURVES, trainer.record.step
            )
            trainer.monitor = stack.enter_context(closing(monitor))
        trainer.train(folder, progress if group.rank == 0 else silent)
    return folder / run.CHECKPOINT


class _Trainer:
    """Only the first process has a `monitor`, and writes."""

    def __init__(
        self, recipe: Recipe, cases: list[Case], group: ProcessGroup, teacher: Teacher | None
    ) -> None:
        self.recipe, self.group = recipe, group
        self.model = model = setup.starting_model(recipe).to(group.device).train()
        for parameter in (each for each in model.parameters() if each.ndim == 4):
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
        self.updater = Updater(model.network, recipe)
        self.examples = Examples(cases, recipe, teacher)
        self.sampler = PatchSampler(self.examples.draw, recipe, group.rank, group.world)
        self.monitor: Monitor | None = None
        self.losses: list[float] = []
        self.record = run.Record(
            recipe=recipe,
            slices=len(self.examples.all),
            data_sha256=fingerprint(cases),
            torch=str(torch.__version__),
            processes=group.world,
        )

    def resume(self, record: run.Record, state: dict[str, Any]) -> None:
        self.record, self.losses = record, state["losses"].tolist()
        self.updater.load_state_dict(state["updater"], record.step)

    def train(self, folder: Path, progress: Progress) -> None:
        recipe, group, model, record = self.recipe, self.group, self.model, self.record
        network = group.wrap(model.network)
        criterion = Loss(recipe.loss, recipe.ssim_weight, recipe.ssim_on, recipe.mean_weight)
        criterion.to(group.device)
        started = time.perf_counter() - record.seconds
        for step in range(record.step, recipe.steps):
            # For dropout.
            torch.default_generator.manual_seed(hash((recipe.seed, step, group.rank)))
            if group.device.type == "cuda":
                torch.cuda.manual_seed(torch.initial_seed())
            batch = self.sampler.batch(step, model.spec.channels)
            low, full = model.normalize(torch.from_numpy(batch).to(group.device))
            with torch.autocast(group.device.type, torch.bfloat16, recipe.autocast == "bf16"):
                denoised = network(low)
            loss = criterion(denoised.float(), full)
            self.losses.append(group.mean(loss))
            if not math.isfinite(self.losses[-1]):
                raise ToolkitError(
                    f"The loss became {self.losses[-1]} at step {step + 1}.\n"
                    "Lower `learning_rate`, and train into a new folder."
                )
            self.updater.step(loss, step)
            record.step, recent = step + 1, _mean(self.losses[-LOG_STEPS:])
            if self.monitor and record.step % LOG_STEPS == 0:
                self.monitor.note(record.step, loss=recent, learning_rate=self.updater.rate)
            if record.step % recipe.check_every == 0 or record.step == recipe.steps:
                record.seconds = time.perf_counter() - started
                self._check(folder, batch[:, 0, 0])
            scored = [f", {db:.2f} dB" for db in record.validation_psnr_db.values()][-1:]
            progress("".join([f"Training, loss {recent:.4f}", *scored]), record.step, recipe.steps)
        if self.monitor:
            starts = range(0, recipe.steps, LOG_STEPS)
            record.loss = [_mean(self.losses[i : i + LOG_STEPS]) for i in starts]
            run.finish(folder, record, Contract(self.updater.result, model.spec))

    def _check(self, folder: Path, patch: Array) -> None:
        record, psnr_db = self.record, None
        if self.monitor:
            result = Contract(self.updater.result, self.model.spec).eval()
            psnr_db = self.monitor.validate(result, patch, record.step, self.group.device)
            self.model.train()
        if (psnr_db := self.group.broadcast(psnr_db)) is None:
            self.updater.observe(_mean(self.losses[-self.recipe.check_every :]))
        else:
            record.validation_psnr_db[record.step] = psnr_db
            self.updater.observe(-psnr_db)
        if self.monitor:
            losses = torch.tensor(self.losses, dtype=torch.float64)
            run.save_state(folder, record, {"updater": self.updater.state_dict(), "losses": losses})


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
