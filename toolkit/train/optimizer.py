"""How the weights move: Adam or Muon, the learning rate's schedule, and the running average."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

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
            torch.optim.AdamW(others, betas=recipe.betas, weight_decay=decay, fused=True)
        ]
        if self._matrices:
            matrices = list(self._matrices.values())
            self._optimizers.append(
                torch.optim.Muon(
                    matrices, weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw"
                )
            )
        self._cuts, self._waited, self._best = 0, 0, math.inf

    def rate(self, step: int) -> float:
        recipe = self.recipe
        if recipe.schedule == "cosine":
            warmed = min(1, (step + 1) / math.ceil(recipe.steps / 20))
            return recipe.learning_rate * warmed * math.cos(math.pi / 2 * step / recipe.steps) ** 2
        cuts = self._cuts + sum(step >= milestone for milestone in recipe.milestones)
        return recipe.learning_rate * recipe.cut**cuts

    def step(self, loss: Tensor, step: int) -> None:
        self.network.zero_grad()
        loss.backward()
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip, foreach=True)
        for weight, matrix in self._matrices.items():
            matrix.grad = None if weight.grad is None else _rows(weight.grad)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self.rate(step)
            optimizer.step()
        if self.result is not self.network:
            self._average(max(1 - self.recipe.average, 9 / (step + 10)))

    def observe(self, loss: float) -> None:
        """On the plateau schedule, cut the rate when `patience` checks have brought no new best."""
        self._waited = 0 if loss < self._best else self._waited + 1
        self._best = min(loss, self._best)
        if self.recipe.schedule == "plateau" and self._waited >= self.recipe.patience:
            self._cuts, self._waited = self._cuts + 1, 0

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self._parts()]
        return {"parts": parts, "plateau": [self._cuts, self._waited, self._best]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, own in zip(self._parts(), state["parts"], strict=True):
            part.load_state_dict(own)
        self._cuts, self._waited, self._best = state["plateau"]

    def _parts(self) -> list[Any]:
        return [self.network, self.result, *self._optimizers]

    @torch.no_grad()
    def _average(self, share: float) -> None:
        for mean, now in zip(self.result.parameters(), self.network.parameters(), strict=True):
            mean.lerp_(now, share)
        for kept, latest in zip(self.result.buffers(), self.network.buffers(), strict=True):
            kept.copy_(latest)


def _rows(weight: Tensor) -> Tensor:
    """A view of a weight as a matrix. Convolutions are stored with channels last."""
    return (weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight).view(len(weight), -1)
