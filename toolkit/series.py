"""Denoises DICOM files into derived series, one slice in memory at a time."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit import DEFAULT_MODEL
from toolkit.denoiser import Denoiser, load
from toolkit.errors import ToolkitError, ToolkitWarning, first_line
from toolkit.files import PathLike, staged
from toolkit.images import dicom
from toolkit.images.derived import DerivedSeries, is_ours
from toolkit.images.preview import save_preview
from toolkit.models import Range
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch
from toolkit.spec import PADDING_BELOW_HU

UNDECLARED_PADDING = (
    "The corners look like padding, but no PixelPaddingValue declares it. Pixels below "
    f"{PADDING_BELOW_HU} HU were treated as padding and kept as they are."
)
DENOISED_BEFORE = "The input was already denoised by toolkit; a second pass removes more detail."


@dataclass(frozen=True)
class Denoised:
    """What `denoise` wrote, and the input files that it left out, with the reasons."""

    output: Path
    series: int
    slices: int
    skipped: dict[Path, str]
    runtime: str
    device: str


def denoise(
    source: PathLike,
    output: PathLike,
    *,
    model: PathLike = DEFAULT_MODEL,
    runtime: str | None = None,
    device: str | None = None,
    precision: str = "fp32",
    weights: PathLike | None = None,
    range: Range | None = None,
    preview: PathLike | None = None,
    progress: Progress = silent,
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
                weights=weights,
                range=range,
                progress=progress,
            )
        )
        headers = [header for series in found.series for header in series]
        for size in {header.size for header in headers}:
            denoiser.spec.check_size(*size, denoiser.name)
        job = _Job(denoiser, root, draft, picture, found.series[0][len(found.series[0]) // 2])
        done = 0
        for series in found.series:
            derived = DerivedSeries(
                f"Denoised by {denoiser.spec.network} in {denoiser.spec.precision}, weights "
                f"SHA-256 {denoiser.spec.weights_sha256}"
            )
            for chunk in _chunks(series, denoiser.spec.batch or 1):
                progress("Denoising", done, len(headers))
                job.process(chunk, derived)
                done += len(chunk)
        progress("Denoising", done, len(headers))
    for note in sorted(job.notes):
        warnings.warn(note, ToolkitWarning, stacklevel=2)
    return Denoised(
        output, len(found.series), done, found.skipped, denoiser.runtime, denoiser.device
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

    def process(self, headers: list[dicom.Header], derived: DerivedSeries) -> None:
        slices = [dicom.read_slice(header.path) for header in headers]
        noisy = np.stack([self._model_input(image) for image in slices])
        for header, image, before, after in zip(
            headers, slices, noisy, self.denoiser(noisy), strict=True
        ):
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

    def _model_input(self, image: dicom.Slice) -> Batch:
        hu = image.hu()
        if is_ours(image.dataset):
            self.notes.add(DENOISED_BEFORE)
        if image.padding is None and hu[0, 0] < PADDING_BELOW_HU:
            self.notes.add(UNDECLARED_PADDING)
        # Declared padding may have any value; the model knows it by a low one.
        hu[image.is_padding(image.stored)] = 2 * PADDING_BELOW_HU
        return hu


def _chunks(series: list[dicom.Header], length: int) -> list[list[dicom.Header]]:
    chunks: list[list[dicom.Header]] = []
    for header in series:
        if not chunks or len(chunks[-1]) == length or chunks[-1][0].size != header.size:
            chunks.append([])
        chunks[-1].append(header)
    return chunks
