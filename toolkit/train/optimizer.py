"""How the weights move: Adam or Muon, the learning rate's schedule, and the running average."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingLR,
    LinearLR,
    MultiStepLR,
    ReduceLROnPlateau,
)
from torch.optim.swa_utils import get_ema_multi_avg_fn

from toolkit.train.recipe import Recipe

# Muon evens out a matrix's directions, which does not suit the thin first and last layers.
MUON_FEWEST_CHANNELS = 8


class Updater:
    """`result` is the network to keep: the average of the weights, if the recipe asks for it."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        self.result = copy.deepcopy(network).eval() if recipe.average else network
        self._parameters = [each for each in network.parameters() if each.requires_grad]
        self._matrices = {
            weight: _rows(weight.detach())
            for weight in self._parameters
            if recipe.optimizer == "muon"
            and weight.ndim in (2, 4)
            and min(weight.shape[:2]) > MUON_FEWEST_CHANNELS
        }
        others = [each for each in self._parameters if each not in self._matrices]
        decay = 0 if self._matrices else recipe.weight_decay
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                others, recipe.learning_rate, recipe.betas, weight_decay=decay, fused=True
            )
        ]
        if self._matrices:
            matrices = list(self._matrices.values())
            self._optimizers.append(
                torch.optim.Muon(
                    matrices, weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw"
                )
            )
        self._schedule = _schedule(self._optimizers[0], recipe)

    @property
    def rate(self) -> float:
        """Of the next step."""
        return float(self._optimizers[0].param_groups[0]["lr"])

    def step(self, loss: Tensor, step: int) -> None:
        self.network.zero_grad()
        loss.backward()
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip, foreach=True)
        for weight, matrix in self._matrices.items():
            matrix.grad = None if weight.grad is None else _rows(weight.grad)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self.rate
            optimizer.step()
        if self.recipe.schedule != "plateau":
            self._schedule.step()
        if self.result is not self.network:
            # Early on, the average forgets its start faster.
            average = get_ema_multi_avg_fn(min(self.recipe.average, (step + 1) / (step + 10)))
            average(list(self.result.parameters()), list(self.network.parameters()), None)
            for kept, latest in zip(self.result.buffers(), self.network.buffers(), strict=True):
                kept.copy_(latest)

    def observe(self, loss: float) -> None:
        """On the plateau schedule, cut the rate when `patience` checks have brought no new best."""
        if self.recipe.schedule == "plateau":
            self._schedule.step(loss)

    def state_dict(self) -> dict[str, Any]:
        cuts, waited, best = 0, 0, math.inf
        if self.recipe.schedule == "plateau":
            cuts = round(math.log(self.rate / self.recipe.learning_rate, self.recipe.cut))
            waited, best = self._schedule.num_bad_epochs, self._schedule.best
        parts = [part.state_dict() for part in self._parts()]
        return {"parts": parts, "plateau": [cuts, waited, best]}

    def load_state_dict(self, state: dict[str, Any], steps: int) -> None:
        """The schedule is not stored, but taken through the same `steps` again."""
        cuts, waited, best = state["plateau"]
        if self.recipe.schedule == "plateau":
            self._schedule.num_bad_epochs, self._schedule.best = waited, best
        else:
            with warnings.catch_warnings(action="ignore"):  # It misses the optimiser's steps.
                for _ in range(steps):
                    self._schedule.step()
        rate = math.prod([self.rate, *[self.recipe.cut] * cuts])
        for part, own in zip(self._parts(), state["parts"], strict=True):
            part.load_state_dict(own)
        self._optimizers[0].param_groups[0]["lr"] = rate

    def _parts(self) -> list[Any]:
        return [self.network, self.result, *self._optimizers]


def _schedule(optimizer: torch.optim.Optimizer, recipe: Recipe) -> Any:
    if recipe.schedule == "steps":
        return MultiStepLR(optimizer, recipe.milestones, recipe.cut)
    if recipe.schedule == "plateau":
        return ReduceLROnPlateau(optimizer, "min", recipe.cut, recipe.patience - 1, 0, eps=0)
    warming = math.ceil(recipe.steps / 20)
    cosine = CosineAnnealingLR(optimizer, recipe.steps)
    return ChainedScheduler([cosine, LinearLR(optimizer, 1 / warming, 1, warming - 1)])


def _rows(weight: Tensor) -> Tensor:
    """A view of a weight as a matrix. Convolutions are stored with channels last."""
    return (weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight).view(len(weight), -1)
