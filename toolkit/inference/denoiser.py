"""A model on a runtime, callable on arrays of any size that the model takes."""

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice, starmap
from typing import Any, Self, Unpack, overload

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from toolkit import DEFAULT_MODEL, runtimes
from toolkit.compiler.backends import Target
from toolkit.errors import Progress, ToolkitError, ToolkitWarning, silent
from toolkit.gpu import arrays
from toolkit.gpu.driver import Cuda
from toolkit.gpu.pipeline import IN_FLIGHT, Pipeline
from toolkit.inference import cpu_choice, first_use, gpu_choice, preflight, tiling
from toolkit.inference.workers import submit_side_by_side, worker_count
from toolkit.models import Model, Source, rebuild_step, resolve
from toolkit.networks.loading.options import Options
from toolkit.runtimes import Batch, Runtime, tensorrt
from toolkit.runtimes.threads import check_threads, using
from toolkit.spec import PADDING_BELOW_HU, Shape, Size, Spec
from toolkit.validation.limits import Request, limits

# Each holds its own buffers.
LOADED_SHAPES = 3
# An image without a unit is on another scale if this share of it is so far beyond the range.
MOST_BEYOND, FAR = 0.01, 1

_Round = tuple[list[int], Callable[[], list[Batch]]]
"""The numbers of some images, and what waits for their batches."""


def load(
    model: Source = DEFAULT_MODEL,
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    threads: int | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> "Denoiser":
    """Load `model` on the fastest runtime for `device`: the CPU, unless it is an engine.

    Unless asked for, `precision` is an exported file's own, or int16 where native code passes
    verification in it, or fp32. A reduced one stays within `max_error`, the RMS in the model's
    unit, of the original module. `threads` are those that it uses on a CPU, by default one for
    each core that this process may have.
    """
    request = Request(precision, max_error)
    return Denoiser(resolve(model, options), runtime, device, progress, request, threads)


class Denoiser:
    """Call it on pixels in the model's unit. Threads may share it; their calls take turns.

    `spec` describes the model. Its precision, and `runtime`, are those chosen for the latest size
    of image. `seam` is the largest difference between two tiles where they met.
    """

    def __init__(
        self,
        model: Model,
        runtime: str | None = None,
        device: str | None = None,
        progress: Progress = silent,
        request: Request | None = None,
        threads: int | None = None,
    ) -> None:
        check_threads(threads)
        self._threads = threads
        self._request = request = request or Request()
        self.name, self.spec = model.name, model.spec
        engine = model.spec.engine
        if engine is not None and device != "cpu":
            tensorrt.check_engine(engine, model.name, partial(rebuild_step, model.spec, model.name))
        self.runtime, self.device = runtimes.choose(model.kind, runtime, device)
        if runtime is None and self.device == "cuda":
            self._chooses = model.kind != "engine"
        else:
            self._chooses = runtime is None and cpu_choice.has_a_choice(model, request)
            if runtime is None and not self._chooses and model.kind in ("module", "onnx"):
                only = runtimes.NATIVE if request.precision == "int16" else runtimes.PORTABLE
                self.runtime, _ = runtimes.choose(model.kind, only, "cpu")
        preflight.check_request(model, request, self.runtime, self.device)
        preflight.check_weights(model)
        self._model: Model | None = model
        self._progress = progress
        self.seam = 0.0
        self._loaded: dict[tuple[Shape, int], tuple[str, first_use.Started]] = {}
        self._enqueued_on: Pipeline | None = None
        # Later sizes go to this GPU too, whichever thread asks for them.
        self._on_device = Cuda().current if self.device == "cuda" else nullcontext
        self._lock = threading.RLock()
        if not self._chooses:
            preflight.check_probe(model, self, self.runtime, self.device)

    @overload
    def __call__(self, pixels: ArrayLike) -> Batch: ...
    @overload
    def __call__(self, pixels: Any) -> Any: ...

    def __call__(self, pixels: Any) -> Any:
        """Denoise (H, W), (slices, H, W) or (slices, channels, H, W); return float32 alike.

        An array on the GPU stays there, and gives one of the same library.
        """
        if arrays.is_on_gpu(pixels):
            with self._lock:
                out = self.enqueue(pixels)
                self.wait()
            return out
        array = np.asarray(pixels)
        images = self._as_nchw(array)
        outputs = self.stream(images, len(images), *images.shape[2:])
        if len(images) == 1:
            return next(outputs).reshape(array.shape)
        result = np.empty(images.shape, np.float32)
        for i, output in enumerate(outputs):
            result[i] = output
        return result.reshape(array.shape)

    def stream(
        self, images: Iterable[ArrayLike], count: int, height: int, width: int
    ) -> Iterator[Batch]:
        """Denoise about `count` images as they come; yield each as (channels, H, W), in order."""
        shape, workers, parts = self._plan(height, width, count)
        # The caller may fill one buffer again and again, so an image that has to wait is copied.
        check = partial(self._checked, size=(height, width), copy=shape[0] * workers > 1)
        checked = starmap(check, enumerate(images))
        if parts is None:
            yield from self._run(checked, shape, workers, 1)
            return
        outputs = self._run(
            chain.from_iterable(map(parts.cut, checked)), shape, workers, len(parts)
        )
        for first in outputs:
            image, seam = parts.join(first, outputs)
            self._note_seam(seam)
            yield image

    def _note_seam(self, seam: float) -> None:
        noticeable = 2 * limits(self.spec).max
        if seam > max(noticeable, 2 * self.seam):
            warnings.warn(
                f"The image is too large for one pass, and {self.name} looks further than its "
                f"tiles overlap, as global attention does. Where they meet they differ by up to "
                f"{self.spec.amount(seam)}.",
                ToolkitWarning,
                stacklevel=4,
            )
        self.seam = max(self.seam, seam)

    def _run(
        self, images: Iterable[Batch], shape: Shape, workers: int, each: int
    ) -> Iterator[Batch]:
        """So many of `images` make up `each` slice."""
        rounds = self._rounds(images, shape, workers)
        started = deque(islice(rounds, IN_FLIGHT - 1 if self.device == "cuda" else 0))
        while True:
            started.extend(islice(rounds, 1))
            if not started:
                return
            numbers, collect = started.popleft()
            with self._lock:
                outputs = collect()
            for number, output in zip(numbers, chain(*outputs), strict=False):
                if not np.isfinite(output).all():
                    raise ToolkitError(
                        f"{self.name} gave NaN or infinite values for slice {number // each}.\n"
                        "Do not use this model on such images; check its weights and range."
                    )
                yield output

    def enqueue(self, pixels: Any, out: Any = None, *, stream: Any = None) -> Any:
        """Queue a float32 device array, and return `out` or a new array without waiting for it.

        The work takes its place on `stream`, and on the arrays' own. `wait` reports NaN.
        """
        source = arrays.view(pixels)
        if self.device != "cuda":
            raise ToolkitError(
                "The array is on a GPU, but the model is on the CPU.\n"
                'Load it with device="cuda", or copy the array to the host.'
            )
        shape = self._batch_shape(*self._nchw(source.shape)[2:])
        self.spec.check_size(*shape[2:], self.name)
        out = arrays.empty_like(pixels) if out is None else out
        target = arrays.view(out)
        arrays.check_pair(source, target)
        given = () if stream is None else (arrays.stream_handle(stream),)
        with self._lock:
            (pipeline,), _ = self._start(shape, 1)
            assert isinstance(pipeline, Pipeline)
            if pipeline is not self._enqueued_on:
                self.wait()
            if source.size:
                self._enqueued_on = pipeline
                pipeline.enqueue(source, target, {source.stream, target.stream, *given})
        return out

    def wait(self) -> None:
        """Wait for all that was enqueued. Raise if any of it holds NaN or infinite values."""
        with self._lock:
            pipeline, self._enqueued_on = self._enqueued_on, None
            if pipeline is not None and not pipeline.wait():
                raise ToolkitError(
                    f"A result of {self.name} on the GPU holds NaN or infinite values.\n"
                    "Replace any in the input, for example with -2000. If it has none, do not use "
                    "this model on such images."
                )

    def prepare(self, height: int, width: int, count: int = 1) -> Spec:
        """Get ready for `count` images of this size, and describe what will run on them."""
        shape, workers, _ = self._plan(height, width, count)
        with self._lock:
            return self._start(shape, workers)[1]

    def close(self) -> None:
        """Free the runtime's memory, after a last `wait`."""
        with self._lock:
            self._model = None
            self._loaded.clear()
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _batch_shape(self, height: int, width: int) -> Shape:
        return self.spec.batch or 1, self.spec.channels, height, width

    def _as_nchw(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "iuf":
            raise ToolkitError(f"The pixels are {array.dtype}.\nGive real numbers.")
        return array.reshape(self._nchw(array.shape))

    def _nchw(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        channels = self.spec.channels
        if len(shape) in (2, 3) and channels == 1:
            shape = (math.prod(shape[:-2]), 1, *shape[-2:])
        if len(shape) != 4 or shape[1] != channels:
            grey = "(H, W), (slices, H, W) or " if channels == 1 else ""
            raise ToolkitError(
                f"{self.name} cannot take the shape {shape}.\n"
                f"Give {grey}(slices, {channels}, H, W)."
            )
        return shape

    def _rounds(self, images: Iterable[Batch], shape: Shape, workers: int) -> Iterator[_Round]:
        """Start one batch on each worker at a time."""
        step, numbered = shape[0], enumerate(images)
        while taken := dict(islice(numbered, step * workers)):
            filled = list(taken.values())
            # A fixed batch is filled up with copies of the last slice.
            filled += filled[-1:] * (-len(filled) % step)
            if step > 1:
                filled = [np.concatenate(filled[i : i + step]) for i in range(0, len(filled), step)]
            with self._lock:
                collect = submit_side_by_side(self._start(shape, workers)[0], filled)
            yield list(taken), collect

    def _checked(self, number: int, image: ArrayLike, *, size: Size, copy: bool) -> Batch:
        pixels = self._as_nchw(np.asarray(image)[None]).astype(np.float32, order="C", copy=copy)
        if pixels.shape[2:] != size:
            raise ToolkitError(
                f"Slice {number} has the shape {pixels.shape[2:]}, not {size}.\n"
                "Stream each size by itself."
            )
        if not np.isfinite(pixels).all():
            raise ToolkitError(
                f"Slice {number} of the input holds NaN or infinite values.\n"
                f"Replace them, for example with -2000, which counts as padding."
            )
        if self.spec.unit is None:
            self._check_scale(number, pixels)
        return pixels

    def _check_scale(self, number: int, pixels: Batch) -> None:
        """Values beyond the range pass through, so 0 to 255 would come back as it went in."""
        low, high = self.spec.range
        beyond = (pixels > high + FAR) | ((pixels < low - FAR) & (pixels >= PADDING_BELOW_HU))
        if beyond.mean() > MOST_BEYOND:
            raise ToolkitError(
                f"{self.name} takes values from 0 to 1, but slice {number} goes from "
                f"{pixels.min():g} to {pixels.max():g}.\nScale it first: divide 8 bits by 255. "
                "toolkit.denoise does that for files."
            )

    def _plan(self, height: int, width: int, count: int) -> tuple[Shape, int, tiling.Tiles | None]:
        """The shape of a batch, the number of workers, and the tiles if there are any."""
        parts = tiling.plan(self.spec, height, width, self.name)
        shape = self._batch_shape(*(parts.size if parts else (height, width)))
        on_graph = self._chooses or runtimes.RUNTIMES[self.runtime].loads == "onnx"
        if self.device != "cpu" or not on_graph:
            return shape, 1, parts
        batches = count * (len(parts) if parts else 1) // shape[0]
        with using(self._threads):
            return shape, worker_count(batches, math.prod(shape)), parts

    def _start(self, shape: Shape, workers: int) -> tuple[list[Runtime], Spec]:
        if self._model is None:
            raise ToolkitError("This denoiser is closed.\nCall toolkit.load again.")
        key = shape, workers
        if key not in self._loaded:
            if len(self._loaded) == LOADED_SHAPES:
                del self._loaded[next(iter(self._loaded))]
            with self._on_device(), using(self._threads):
                self._loaded[key] = self._load(self._model, shape, workers)
        # The latest goes last, and so is dropped last.
        self._loaded[key] = self._loaded.pop(key)
        self.runtime, (loaded, chosen) = self._loaded[key]
        if (chosen.precision, chosen.reduction) != (self.spec.precision, self.spec.reduction):
            self.spec = replace(self.spec, precision=chosen.precision, reduction=chosen.reduction)
        return loaded, chosen

    def _load(self, model: Model, shape: Shape, workers: int) -> tuple[str, first_use.Started]:
        if self._chooses and self.device == "cpu":
            return cpu_choice.start(model, shape, workers, self._request, self._progress)
        if self._chooses:
            return gpu_choice.start(model, shape, self._request, self._progress)
        target = Target.at(self.runtime, self.device)
        started = first_use.start(model, shape, workers, target, self._request, self._progress)
        return self.runtime, started
