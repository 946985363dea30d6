"""Denoises DICOM files into derived series, with a few slices in memory at a time."""

import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar, Unpack

from toolkit import DEFAULT_MODEL
from toolkit.budget import limits
from toolkit.denoiser import Denoiser, load
from toolkit.errors import ToolkitError, ToolkitWarning, first_line
from toolkit.files import PathLike, staged
from toolkit.images import dicom
from toolkit.images.derived import DerivedSeries, is_ours
from toolkit.images.preview import save_preview
from toolkit.models import Source
from toolkit.networks import BASELINES
from toolkit.networks.options import Options
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch
from toolkit.spec import PADDING_BELOW_HU, Size, Spec

UNDECLARED_PADDING = (
    "The corners look like padding, but no PixelPaddingValue declares it. Pixels below "
    f"{PADDING_BELOW_HU} HU were treated as padding and kept as they are."
)
DENOISED_BEFORE = "The input was already denoised by toolkit; a second pass removes more detail."
# Enough for the next round of the widest CPU.
SLICES_AHEAD = 16

T = TypeVar("T")
R = TypeVar("R")
_Read = tuple[dicom.Header, dicom.Slice, Batch]


@dataclass(frozen=True)
class Denoised:
    """What `denoise` wrote, and the input files that it left out, with the reasons.

    `specs` describes what ran on each size of slice.
    """

    output: Path
    series: int
    slices: int
    skipped: dict[Path, str]
    runtime: str
    device: str
    specs: dict[Size, Spec]


def denoise(
    source: PathLike,
    output: PathLike,
    *,
    model: Source = DEFAULT_MODEL,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    preview: PathLike | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Denoised:
    """Denoise a DICOM CT file into a new file, or a folder into a new folder laid out alike.

    A file goes into a new folder if `output` ends in a slash.
    `preview` names a PNG to write, of the middle slice of the first series.
    """
    into_folder = os.fspath(output).endswith(("/", os.sep))
    source, output = Path(source), Path(output)
    root = source.parent if into_folder and source.is_file() else source
    for target in filter(None, (output, preview)):
        if source.is_dir() and Path(target).resolve().is_relative_to(source.resolve()):
            raise ToolkitError(f"{target} lies inside the input.\nChoose a place outside {source}.")
    if preview is not None and Path(preview).resolve().is_relative_to(output.resolve()):
        raise ToolkitError(f"{preview} lies inside the output.\nPut the picture beside it.")
    if preview is not None and Path(preview).suffix.lower() != ".png":
        raise ToolkitError(f"The preview is a PNG picture.\nEnd the name {preview} in .png.")
    with ExitStack() as stack:
        picture = None if preview is None else stack.enter_context(staged(Path(preview)))
        draft = stack.enter_context(staged(output))
        found = dicom.scan(source)
        denoiser = stack.enter_context(
            load(
                model,
                runtime=runtime,
                device=device,
                precision=precision,
                max_error=max_error,
                progress=progress,
                **options,
            )
        )
        denoiser.spec.check_hu(denoiser.name)
        sizes = Counter(header.size for series in found.series for header in series)
        for size in sizes:
            denoiser.spec.check_size(*size, denoiser.name)
        pictured = found.series[0][len(found.series[0]) // 2]
        job = _Job(denoiser, root, draft, picture, pictured)
        done = 0
        for series in found.series:
            for _ in stack.enter_context(closing(job.process(series))):
                done += 1
                progress("Denoising", done, sizes.total())
    for note in sorted(job.notes):
        warnings.warn(note, ToolkitWarning, stacklevel=2)
    return Denoised(
        output, len(found.series), done, found.skipped, denoiser.runtime, denoiser.device, job.specs
    )


class _Job:
    """Writes each slice under `draft` at the place that it has under `root`."""

    def __init__(
        self,
        denoiser: Denoiser,
        root: Path,
        draft: Path,
        picture: Path | None,
        pictured: dicom.Header,
    ) -> None:
        self.denoiser, self.root, self.draft = denoiser, root, draft
        self.picture, self.pictured = picture, pictured
        self.notes: set[str] = set()
        self.specs: dict[Size, Spec] = {}

    def process(self, series: list[dicom.Header]) -> Generator[None]:
        """Yield once for each slice. One thread reads ahead and another writes behind."""
        runs = [(size, list(headers)) for size, headers in groupby(series, lambda h: h.size)]
        specs = {(h, w): self.denoiser.prepare(h, w, len(headers)) for (h, w), headers in runs}
        self.specs |= specs
        used = " or ".join(sorted(set(map(_arithmetic, specs.values()))))
        spec = self.denoiser.spec
        how = f"in {used}, weights SHA-256 {spec.weights_sha256}"
        if spec.network in BASELINES:
            how = f"with sigma {spec.arguments.get('sigma') or 'estimated for each slice'}"
        derived = DerivedSeries(f"Denoised by {spec.network} {how}")
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            for size, headers in runs:
                waiting: deque[_Read] = deque()
                inputs = _note(waiting, _ahead(reader, self._read, headers))
                outputs = self.denoiser.stream(inputs, len(headers), *size)
                results = ((waiting.popleft(), output[0]) for output in outputs)
                yield from _ahead(writer, partial(self._write, derived), results)

    def _read(self, header: dicom.Header) -> _Read:
        image = dicom.read_slice(header.path)
        if is_ours(image.dataset):
            self.notes.add(DENOISED_BEFORE)
        hu = image.model_input()
        if image.padding is None and hu[0, 0] < PADDING_BELOW_HU:
            self.notes.add(UNDECLARED_PADDING)
        return header, image, hu

    def _write(self, derived: DerivedSeries, result: tuple[_Read, Batch]) -> None:
        (header, image, before), after = result
        target = self.draft / header.path.relative_to(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            derived.write(image, after - before, target)
        except Exception as error:  # pydicom meets a bad attribute only when it needs it.
            raise ToolkitError(
                f"Cannot write the denoised {header.path}: {first_line(error)}.\n"
                "Check the free space, and the source's header with a DICOM validator."
            ) from error
        if self.picture is not None and header is self.pictured:
            save_preview(image.hu(), dicom.read_slice(target).hu(), self.picture)


def _arithmetic(spec: Spec) -> str:
    if spec.precision == "fp32":
        return spec.precision
    return f"{spec.precision} (verified to {spec.amount(limits(spec).rms)} RMS)"


def _note(waiting: deque[_Read], reads: Iterable[_Read]) -> Iterator[Batch]:
    """Yield each slice's pixels, and keep the slice until they come back."""
    for read in reads:
        waiting.append(read)
        yield read[2]


def _ahead(pool: Executor, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `pool.map`, but with a bounded number of items in memory."""
    started: deque[Future[R]] = deque()
    for item in items:
        started.append(pool.submit(work, item))
        while started and (len(started) > SLICES_AHEAD or started[0].done()):
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
