"""A model on a runtime, callable on arrays of any size that the model takes."""

import math
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from toolkit import DEFAULT_MODEL, runtimes
from toolkit.budget import Request
from toolkit.errors import ToolkitError
from toolkit.export import admission, specialise
from toolkit.export.target import Target
from toolkit.files import PathLike
from toolkit.models import Model, Range, resolve
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch, Runtime, tensorrt
from toolkit.runtimes.lanes import lane_count, run_side_by_side
from toolkit.spec import Shape, Spec

# Each holds its own buffers.
LOADED_SHAPES = 3


def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> "Denoiser":
    """Load `model` on the fastest runtime for `device`: the CPU, unless it is an engine.

    `precision` is fp32 unless asked for, or an exported file's own. A reduced one stays within
    `max_error`, the RMS in the model's unit, of the original module.
    """
    request = Request(precision, max_error)
    return Denoiser(resolve(model, weights, range), runtime, device, progress, request)


class Denoiser:
    """Call it on pixels in the model's unit. Threads may share it; their calls take turns.

    `spec` describes the model, with the precision chosen for the latest size of image.
    """

    def __init__(
        self,
        model: Model,
        runtime: str | None = None,
        device: str | None = None,
        progress: Progress = silent,
        request: Request | None = None,
    ) -> None:
        self._request = request = request or Request()
        self.name, self.spec = model.name, model.spec
        engine = model.spec.engine
        if engine is not None and device != "cpu":
            tensorrt.check_engine(engine, model.name)
        self.runtime, self.device = runtimes.choose(model.kind, runtime, device)
        admission.check_request(model, request, self.runtime, self.device)
        admission.check_weights(model)
        self._model: Model | None = model
        self._progress = progress
        self._loaded: dict[tuple[Shape, int] | None, tuple[list[Runtime], Spec]] = {}
        self._lock = threading.Lock()
        admission.check_probe(model, self, self.runtime, self.device)

    def __call__(self, pixels: ArrayLike) -> Batch:
        """Denoise (H, W), (slices, H, W) or (slices, channels, H, W); return float32 alike."""
        array = np.asarray(pixels)
        images = self._as_nchw(array)
        result = np.empty(images.shape, np.float32)
        for i, output in enumerate(self.stream(images, len(images), *images.shape[2:])):
            result[i] = output
        return result.reshape(array.shape)

    def stream(
        self, images: Iterable[ArrayLike], count: int, height: int, width: int
    ) -> Iterator[Batch]:
        """Denoise about `count` images as they come; yield each as (channels, H, W), in order."""
        shape = (self.spec.batch or 1, self.spec.channels, height, width)
        step, lanes = shape[0], self._lanes(shape, count)
        numbered = enumerate(images)
        while taken := [self._checked(*each, shape) for each in islice(numbered, step * lanes)]:
            # A fixed batch is filled up with copies of the last slice.
            filled = [image for _, image in taken] + [taken[-1][1]] * (-len(taken) % step)
            batches = [
                np.array(filled[i : i + step], order="C") for i in range(0, len(filled), step)
            ]
            with self._lock:
                outputs = run_side_by_side(self._start(shape, lanes)[0], batches)
            for (number, _), output in zip(taken, chain(*outputs), strict=False):
                if not np.isfinite(output).all():
                    raise ToolkitError(
                        f"{self.name} gave NaN or infinite values for slice {number}.\n"
                        "Do not use this model on such images; check its weights and range."
                    )
                yield output

    def prepare(self, height: int, width: int, count: int = 1) -> Spec:
        """Get ready for `count` images of this size, and describe what will run on them."""
        shape = (self.spec.batch or 1, self.spec.channels, height, width)
        with self._lock:
            return self._start(shape, self._lanes(shape, count))[1]

    def close(self) -> None:
        """Free the runtime's memory."""
        with self._lock:
            self._model = None
            self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _as_nchw(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "iuf":
            raise ToolkitError(f"The pixels are {array.dtype}.\nGive real numbers.")
        channels = self.spec.channels
        if array.ndim in (2, 3) and channels == 1:
            array = array[None, None] if array.ndim == 2 else array[:, None]
        if array.ndim != 4 or array.shape[1] != channels:
            grey = "(H, W), (slices, H, W) or " if channels == 1 else ""
            raise ToolkitError(
                f"{self.name} cannot take the shape {array.shape}.\n"
                f"Give {grey}(slices, {channels}, H, W)."
            )
        self.spec.check_size(array.shape[2], array.shape[3], self.name)
        return array

    def _checked(self, number: int, image: ArrayLike, shape: Shape) -> tuple[int, Batch]:
        pixels = self._as_nchw(np.asarray(image)[None])[0].astype(np.float32)
        if pixels.shape != shape[1:]:
            raise ToolkitError(
                f"Slice {number} has the shape {pixels.shape}, not {shape[1:]}.\n"
                "Stream each size by itself."
            )
        if not np.isfinite(pixels).all():
            raise ToolkitError(
                f"Slice {number} of the input holds NaN or infinite values.\n"
                f"Replace them, for example with -2000, which counts as padding."
            )
        return number, pixels

    def _lanes(self, shape: Shape, count: int) -> int:
        self.spec.check_size(shape[2], shape[3], self.name)
        if self.device != "cpu" or self.runtime == "torch":
            return 1
        return lane_count(count // shape[0], math.prod(shape))

    def _start(self, shape: Shape, lanes: int) -> tuple[list[Runtime], Spec]:
        if self._model is None:
            raise ToolkitError("This denoiser is closed.\nCall toolkit.load again.")
        key = None if self._model.kind == "engine" else (shape, lanes)
        started = self._loaded.pop(key, None)
        if started is None:
            if len(self._loaded) == LOADED_SHAPES:
                del self._loaded[next(iter(self._loaded))]
            target = Target.at(shape, self.runtime, self.device)
            started = specialise.start(
                self._model, shape, lanes, target, self._request, self._progress
            )
        self._loaded[key] = started
        chosen = started[1]
        self.spec = replace(self.spec, precision=chosen.precision, reduction=chosen.reduction)
        return started
