"""Images to test a model on: made up in its unit, or picked from the user's."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit.datasets.patients import USUAL_PIXEL_MM, Sample
from toolkit.errors import ToolkitError
from toolkit.spec import FLOOR_HU, Spec

# What a model without a unit sees as 1.
WHITE_HU = 1400


def in_unit(hu: NDArray[np.float32], spec: Spec) -> NDArray[np.float32]:
    return hu if spec.unit == "HU" else ((hu - FLOOR_HU) / (WHITE_HU - FLOOR_HU)).clip(0, 1)


def read_samples(path: Path, spec: Spec, most: int) -> list[Sample]:
    """Read up to `most` slices, evenly spread, from images or `.npz` pairs."""
    from toolkit.datasets import pairs
    from toolkit.images import scaling, scan

    with scan.discreet():
        found = scan.scan(path, scan.Units(spec.unit, assumed=True))
        if archives := pairs.archives_among(found.skipped):
            cases = [pairs.read_archive(file, file.name, spec.unit) for file in archives]
            slices = [(case, i) for case in cases for i in range(case.count)]
            return [case.read(i) for case, i in _spread(slices, most)]
        stacks = found.whole(path)
        # Pictures beside CT series are not CT.
        stacks = [s for s in stacks if s.modality and s.unit == spec.unit] or stacks
        if any(stack.unit != spec.unit for stack in stacks):
            takes = "HU" if spec.unit else "values from 0 to 1"
            raise ToolkitError(
                f"{spec.network} takes {takes}, but {path} holds other images.\n"
                "Give data of the kind that it will denoise."
            )
        frames = _spread([(stack, i) for stack in stacks for i in range(stack.count)], most)
        scales = {stack: scaling.scale_of(stack) for stack in dict(frames)}
        samples = []
        for stack, i in frames:
            image = scales[stack].model_input(stack.frame(i), i)[0]
            pixel_mm = stack.spacing_mm() or USUAL_PIXEL_MM
            samples.append(Sample(image, image, pixel_mm))
        return samples


def _spread[T](items: list[T], most: int) -> list[T]:
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(len(items), most))]
