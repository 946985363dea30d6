"""Writes noisier copies of images: CT at a lower dose, or other images with a kind of noise."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from toolkit import __version__
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike
from toolkit.images.scaling import scale_of
from toolkit.images.scan import Units
from toolkit.images.stack import Derivation, Pixels, Stack
from toolkit.jobs.run import Mismatch, Result, run
from toolkit.jobs.task import Outcome, Step
from toolkit.simulation.request import Degradation
from toolkit.spec import Size


def simulate(
    source: PathLike,
    output: PathLike,
    *,
    dose: float | None = None,
    kernel: str | None = None,
    pixel_mm: float | None = None,
    noise: str | None = None,
    sigma: float | None = None,
    seed: int = 0,
    unit: str | None = None,
    rescale: tuple[float, float] | None = None,
    progress: Progress = silent,
) -> Result:
    """Write `source` at `dose` times its own if it is CT, or else with `noise` of `sigma`.

    Files and folders are treated as by `denoise`. Without `kernel`, each slice's own noise sets the
    level and texture. `pixel_mm` is for formats that do not state it.
    """
    wish = Degradation(dose, kernel, noise, sigma, seed)
    if pixel_mm is not None and not 0.001 <= pixel_mm <= 10:
        raise ToolkitError(f"A pixel of {pixel_mm:g} mm is out of range.\nGive 0.001 to 10.")
    return run(source, output, _Simulating(wish, pixel_mm), Units(unit, rescale), progress)[0]


@dataclass(frozen=True)
class _Simulating:
    wish: Degradation
    pixel_mm: float | None

    def identity(self, stack: Stack) -> str:
        if stack.unit and self.wish.dose is None:
            raise Mismatch("it is CT, whose noise follows from a dose", "Give --dose 0.25.")
        if not stack.unit and self.wish.sigma is None:
            raise Mismatch(
                "--dose is for CT, and this is not in HU",
                "Give --sigma 25, or --unit HU if it is CT in a format without units.",
            )
        return f"{__version__} {self}"

    def start(self, stack: Stack, outcome: Outcome, progress: Progress) -> Step:
        pixel_mm = self.pixel_mm or stack.spacing_mm() or 0
        if stack.unit and not 0.001 <= pixel_mm <= 10:
            raise ToolkitError(f"{stack.files[0]} states no usable pixel size.\nAdd --pixel-mm.")
        outcome.model = text = self.wish.describe(stack.unit)

        def each_image(images: Iterable[Pixels], count: int, size: Size) -> Iterator[Pixels]:
            for image in images:
                planes = [self.wish.apply(p, stack.unit, pixel_mm, outcome.notes) for p in image]
                yield np.stack(planes)

        return Step(Derivation("Simulated", f"Simulated {text}"), each_image, scale_of(stack))

    def close(self) -> None:
        """It holds nothing."""
