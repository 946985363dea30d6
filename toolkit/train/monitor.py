"""Scores the validation patients, and writes curves and pictures for TensorBoard."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tensorboardX import SummaryWriter

from toolkit.datasets.patients import Case, centre
from toolkit.networks.contract import Contract
from toolkit.quality.metrics import ABDOMEN_WINDOW, score
from toolkit.train.examples import Array, Examples

MOST_SLICES, MOST_SIDE = 16, 512


class Monitor:
    def __init__(
        self, cases: Sequence[Case], examples: Examples, folder: Path, first_step: int
    ) -> None:
        recipe = examples.recipe
        self.window = recipe.normalize
        if recipe.unit == "HU" and recipe.normalize != recipe.range:
            self.window = ABDOMEN_WINDOW
        places = [(case, i) for case in cases for i in range(case.count)]
        self.pairs = []
        for case, i in places[:: -(-len(places) // MOST_SLICES) or 1]:
            sample, rng = case.read(i), np.random.default_rng(i)
            pair = (
                np.stack([sample.low, sample.full])
                if case.paired
                else examples.degrade(sample.full, sample.pixel_mm, rng)
            )
            self.pairs.append(centre(pair, MOST_SIDE).copy())
        # What a killed run logged after its last state is dropped.
        self.writer = SummaryWriter(str(folder), purge_step=first_step + 1)

    def note(self, step: int, **figures: float) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name, value, step)

    def validate(
        self, model: Contract, patch: Array, step: int, device: torch.device
    ) -> float | None:
        """The mean PSNR, if there are patients for it. Else the picture is of `patch`."""
        scores = []
        for low, full in self.pairs or [patch]:
            with torch.no_grad():
                image = torch.from_numpy(low).expand(1, model.spec.channels, -1, -1)
                denoised = model(image.to(device))[0, 0].cpu().numpy()
            scores.append(score(denoised, full, self.window).psnr_db)
        picture = np.interp(np.hstack([low, denoised, full]), self.window, (0, 1))
        self.writer.add_image("noisy, denoised, target", picture, step, dataformats="HW")
        psnr_db = float(np.mean(scores)) if self.pairs else None
        if psnr_db is not None:
            self.note(step, validation_psnr_db=psnr_db)
        self.writer.flush()
        return psnr_db

    def close(self) -> None:
        self.writer.close()
