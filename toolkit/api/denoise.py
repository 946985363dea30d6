"""Denoises the images under a path, with a few slices in memory at a time."""

import math
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Unpack

import numpy as np

from toolkit import DEFAULT_MODEL, GENERAL_MODEL, __version__
from toolkit.api.verify import any_size
from toolkit.errors import Progress, ToolkitError, UnavailableError, silent
from toolkit.files import PathLike, refuse_inside, staged
from toolkit.images import contents, scaling
from toolkit.images.preview import save_preview
from toolkit.images.scan import Units, discreet, scan
from toolkit.images.stack import PADDING, Derivation, Pixels, Stack
from toolkit.inference.denoiser import Denoiser
from toolkit.jobs.run import Mismatch, Result, run
from toolkit.jobs.task import Outcome, Step
from toolkit.models import Model, Source, anchored, own_code, resolve
from toolkit.networks import BASELINES
from toolkit.networks.loading.options import Options
from toolkit.runtimes import NATIVE, PORTABLE, able
from toolkit.runtimes.threads import check_threads
from toolkit.spec import PADDING_BELOW_HU, Size, Spec
from toolkit.validation.limits import Request, limits

UNDECLARED_PADDING = (
    "The corners look like padding, but no PixelPaddingValue declares it. Pixels below "
    f"{PADDING_BELOW_HU} HU were treated as padding and kept as they are."
)
DENOISED_BEFORE = "The input was already denoised by toolkit; a second pass removes more detail."
LOADED_JOBS = 2
# With more sizes than this in a job, a series of fewer pixels is not worth a graph of its own.
FEW_SIZES, FEW_PIXELS = 4, 2**22


def denoise(
    source: PathLike,
    output: PathLike,
    *,
    model: "Source | None" = None,
    unit: str | None = None,
    rescale: tuple[float, float] | None = None,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    preview: PathLike | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Result:
    """Denoise a file into a new file, or a folder into a folder laid out alike.

    Without `model`, CT gets ct-dfds and other images get general. `unit` and `rescale` are as for
    `read`. A file goes into a new folder if `output` ends in a slash. `preview` names a PNG to
    write, of the middle slice of the first series. If any series fails the others are still done,
    and IncompleteError is raised; the same call then does only what is missing.
    """
    units, request = Units(unit, rescale), Request(precision, max_error)
    check_threads(threads)
    if scheduler is not None:
        model, options = anchored(model, options)
    operation = _Denoising(model, options, runtime, device, request, bool(rescale), threads)
    with ExitStack() as stack:
        if preview is not None:
            _check_preview(Path(preview), Path(source), Path(output))
            picture = stack.enter_context(staged(Path(preview)))
        result, first, place = run(source, output, operation, units, progress, scheduler)
        if preview is not None:
            _save_preview(first, place, units, picture)
    return result


@dataclass
class _Loaded:
    models: dict[object, Model] = field(default_factory=dict)
    denoisers: dict[object, Denoiser] = field(default_factory=dict)


_loaded: OrderedDict[str, _Loaded] = OrderedDict()
_loading = threading.RLock()


@dataclass
class _Denoising:
    """What it loads stays in the process, where a worker finds it again for the next series."""

    model: "Source | None"
    options: Options
    runtime: str | None
    device: str | None
    request: Request
    rescaled: bool
    threads: int | None
    sizes: dict[str, set[Size]] = field(default_factory=dict)
    job: str = field(default_factory=lambda: uuid.uuid4().hex)

    def identity(self, stack: Stack) -> str:
        model = self._resolve(stack)
        _check_suits(model, stack)
        self.sizes.setdefault(model.name, set()).update(size for size, _ in stack.runs)
        return f"{__version__} {model.spec.to_json()} {self.request} {own_code(self.model)}"

    def start(self, stack: Stack, outcome: Outcome, progress: Progress) -> Step:
        if stack.unit is None:
            found = contents.measure(stack)
            contents.check_picture(stack, found, model_named=self.model is not None)
            scale = scaling.to_denoise(stack, found, self._resolve(stack).spec.channels)
        else:
            scale = scaling.of_ct(contents.check_ct(stack, rescaled=self.rescaled))
        denoiser = self._load(stack, progress)
        parts = stack.channels // denoiser.spec.channels
        outcome.specs = {size: denoiser.prepare(*size, count * parts) for size, count in stack.runs}
        outcome.model, outcome.runtime = denoiser.name, denoiser.runtime
        outcome.device = denoiser.device
        if stack.denoised_before:
            outcome.notes.add(DENOISED_BEFORE)

        def planes(images: Iterable[Pixels]) -> Iterator[Pixels]:
            for image in images:
                if stack.modality == "CT" and PADDING != image[0, 0, 0] < PADDING_BELOW_HU:
                    outcome.notes.add(UNDECLARED_PADDING)
                yield from np.split(image, parts) if parts > 1 else [image]

        def each_image(images: Iterable[Pixels], count: int, size: Size) -> Iterator[Pixels]:
            outputs = denoiser.stream(planes(images), count * parts, *size)
            for first in outputs:
                yield np.concatenate([first, *islice(outputs, parts - 1)]) if parts > 1 else first

        return Step(_derivation(denoiser.spec, outcome.specs.values()), each_image, scale)

    def close(self) -> None:
        for denoiser in _loaded.pop(self.job, _Loaded()).denoisers.values():
            denoiser.close()

    def _mine(self) -> _Loaded:
        if self.job not in _loaded and len(_loaded) >= LOADED_JOBS:
            _loaded.popitem(last=False)
        return _loaded.setdefault(self.job, _Loaded())

    def _resolve(self, stack: Stack) -> Model:
        source = self.model
        if source is None:
            source = DEFAULT_MODEL if stack.unit else GENERAL_MODEL
        with _loading:
            models, key = self._mine().models, source if self.model is None else None
            if key not in models:
                models[key] = resolve(source, self.options)
            return models[key]

    def _load(self, stack: Stack, progress: Progress) -> Denoiser:
        with _loading:
            model, denoisers = self._resolve(stack), self._mine().denoisers
            key = model.name, self._takes_any_size(model, stack)
            if key not in denoisers:
                try:
                    runtime = self.runtime
                    if key[1]:
                        model = any_size(model, progress) if model.kind == "module" else model
                        runtime = runtime or PORTABLE
                    denoisers[key] = Denoiser(
                        model, runtime, self.device, progress, self.request, self.threads
                    )
                except ToolkitError as error:
                    # It would meet every series, so it must not pass for the fault of one.
                    if type(error) is ToolkitError:
                        raise UnavailableError(str(error)) from error
                    raise
            return denoisers[key]

    def _takes_any_size(self, model: Model, stack: Stack) -> bool:
        """In a folder of radiographs each has its own size, and would wait for its own code."""
        pixels = sum(math.prod(size) * count for size, count in stack.runs)
        on_graph = self.runtime in (None, *able("onnx", "cpu")) and self.runtime != NATIVE
        usual = on_graph and self.device in (None, "cpu")
        dynamic = model.kind in ("module", "onnx") and model.fingerprint and not model.spec.size
        many = len(self.sizes[model.name]) > FEW_SIZES
        return bool(many and pixels < FEW_PIXELS and usual and dynamic and not self.request.reduces)


def _check_suits(model: Model, stack: Stack) -> None:
    spec, name = model.spec, model.name
    if spec.unit and not stack.unit and stack.modality:
        reason = f"{name} is a CT model, and this is {stack.modality}"
        raise Mismatch(reason, f"Use --model {GENERAL_MODEL}, or drop --model.")
    if spec.unit and not stack.unit:
        raise Mismatch(
            f"{name} takes HU, and this format states no unit",
            "If it holds CT, add --unit HU, with --rescale 1 -1024 if its values are HU + 1024. "
            f"Otherwise use --model {GENERAL_MODEL}.",
        )
    if stack.unit and not spec.unit:
        raise Mismatch(
            f"{name} takes values from 0 to 1, but these images are in HU",
            f"Use --model {DEFAULT_MODEL}. For your own weights, give --range LO HI: the HU that "
            "they were trained to see as 0 and 1.",
        )
    if spec.channels not in (1, stack.channels):
        reason = f"{name} takes {spec.channels} channels, and this has {stack.channels}"
        raise Mismatch(reason, f"Use a model of one channel, such as {GENERAL_MODEL}.")


def _derivation(spec: Spec, used: Iterable[Spec]) -> Derivation:
    arithmetic = " or ".join(sorted(set(map(_arithmetic, used))))
    how = f"in {arithmetic}, weights SHA-256 {spec.weights_sha256}"
    if spec.network in BASELINES:
        how = f"with sigma {spec.arguments.get('sigma') or 'estimated for each slice'}"
    return Derivation("Denoised", f"Denoised by {spec.network} {how}")


def _arithmetic(spec: Spec) -> str:
    if spec.precision == "fp32":
        return spec.precision
    return f"{spec.precision} (verified to {spec.amount(limits(spec).rms)} RMS)"


def _check_preview(preview: Path, source: Path, output: Path) -> None:
    refuse_inside(preview, source)
    if preview.resolve().is_relative_to(output.resolve()):
        raise ToolkitError(f"{preview} lies inside the output.\nPut the picture beside it.")
    if preview.suffix.lower() != ".png":
        raise ToolkitError(f"The preview is a PNG picture.\nEnd the name {preview} in .png.")


def _save_preview(stack: Stack, place: Callable[[Path], Path], units: Units, picture: Path) -> None:
    middle, sources = stack.count // 2, stack.sources()
    written = place(sources[middle])
    with discreet():
        (result,) = scan(written, units).whole(written)
        frames = stack.frame(middle), result.frame(middle - sources.index(sources[middle]))
        scale = scaling.scale_of(stack)
    before, after = (scale.model_input(frame, middle)[0] for frame in frames)
    save_preview(before, after, stack.unit, picture)
