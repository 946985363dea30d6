"""The inputs that artifacts are verified on, and the separate ones that precision is chosen on."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.datasets.patients import centre
from toolkit.datasets.samples import in_unit, read_samples
from toolkit.files import PathLike
from toolkit.runtimes import Batch
from toolkit.simulation.scenes import CLUTTER, phantom, scene
from toolkit.spec import FLOOR_HU, Shape, Spec

# Batch, height and width: usual, odd, batched, smallest and narrow. We trace at none of them.
DYNAMIC_CASES = ((1, 512, 512), (1, 509, 511), (3, 96, 130), (1, 0, 0), (2, 161, 33))
DATA_SLICES = 8
# Reduced precision is verified on this many scenes, or on fewer that have about as many pixels.
SCENES, SCENE_PIXELS = 4, 2**20
# Verification takes its seeds from below the first of these.
CALIBRATION_SEEDS, TUNING_SEEDS = range(1000, 1032), range(2000, 2014)
# So many more of the tuning images are crowded with metal.
CROWDED = 7
STUDY_SIDE = 128


@dataclass(frozen=True)
class Slices:
    """The user's slices, (H, W). Those that verify are never among those that calibrate."""

    verify: tuple[Batch, ...] = ()
    calibrate: tuple[Batch, ...] = ()


def read_slices(data: PathLike | None, spec: Spec, *, calibrating: bool = False) -> Slices:
    if data is None:
        return Slices()
    samples = read_samples(Path(data), spec, DATA_SLICES * (2 if calibrating else 1))
    images = tuple(sample.low for sample in samples)
    for height, width in {image.shape for image in images}:
        spec.check_size(height, width, "The artifact")
    return Slices(images[::2], images[1::2]) if calibrating else Slices(images)


def verification_cases(spec: Spec, slices: Slices, *, reduced: bool) -> dict[str, Batch]:
    """CT-like batches in every kind of shape that `spec` allows, then the user's slices."""
    cases = {}
    for seed, (batch, *sides) in enumerate(DYNAMIC_CASES[:2] if spec.size else DYNAMIC_CASES):
        height, width = spec.size or (max(side, spec.min_side) for side in sides)
        shape = (spec.batch or batch, spec.channels, height, width)
        cases[f"phantom {seed + 1}"] = phantom(shape, seed)
    # Norms divide by a variance of nearly zero here, and rounding errors do not average out.
    cases["empty air"] = np.full(shape, FLOOR_HU, np.float32)
    for seed, (batch, channels, *sides) in enumerate(spec.branches):
        # An engine may take fewer shapes than the graph that it was built from.
        height, width = spec.size or sides
        if max(height, width) <= spec.max_side:
            shape = (spec.batch or batch, channels, height, width)
            cases[f"branch {seed + 1}"] = phantom(shape, seed)
    if reduced:
        shape = spec.usual_shape
        for seed in range(min(SCENES, math.ceil(SCENE_PIXELS / math.prod(shape)))):
            cases[f"scene {seed + 1}"] = scene(shape, seed + 1)
        cases["crowded metal"] = scene(shape, 1, CLUTTER)
    cases = {name: in_unit(batch, spec) for name, batch in cases.items()}
    for i, image in enumerate(slices.verify):
        cases[f"data {i + 1}"] = _as_batch(image, spec.batch or 1, spec)
    return cases


def calibration_images(spec: Spec, slices: Slices) -> list[Batch]:
    """The user's slices add to ours: a few scans would leave no room for the next one's metal."""
    images = _made_up(spec, CALIBRATION_SEEDS) + _crowded(spec, CALIBRATION_SEEDS)
    return images + [_as_batch(x, 1, spec) for x in slices.calibrate]


def tuning_images(spec: Spec, slices: Slices) -> list[Batch]:
    """Small images, on which many mixes of precisions can be tried."""
    size = study_shape(spec)[2:]
    centres = [centre(image, size) for image in slices.calibrate]
    air = in_unit(np.full((1, spec.channels, *size), FLOOR_HU, np.float32), spec)
    images = [*_made_up(spec, TUNING_SEEDS), air, *_crowded(spec, TUNING_SEEDS[:CROWDED])]
    return images + [_as_batch(x, 1, spec) for x in centres]


def study_shape(spec: Spec) -> Shape:
    """A network that takes only one size has that in its own Spec."""
    side = max(STUDY_SIDE, spec.min_side)
    return 1, spec.channels, *(spec.size or (side, side))


def _made_up(spec: Spec, seeds: range) -> list[Batch]:
    shape = study_shape(spec)
    return [in_unit((scene if seed % 13 else phantom)(shape, seed), spec) for seed in seeds]


def _crowded(spec: Spec, seeds: range) -> list[Batch]:
    return [in_unit(scene(study_shape(spec), 3 * seed, CLUTTER), spec) for seed in seeds]


def _as_batch(image: Batch, batch: int, spec: Spec) -> Batch:
    return np.ascontiguousarray(np.broadcast_to(image, (batch, spec.channels, *image.shape)))
