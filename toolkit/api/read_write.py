"""A whole series in memory."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from toolkit.errors import ToolkitError
from toolkit.files import PathLike, mirror, refuse_inside, staged
from toolkit.images.dicom.sorting import is_dicomdir
from toolkit.images.scan import Units, check_same_format, discreet, scan
from toolkit.images.stack import Derivation, Pixels, Results, Stack


@dataclass(frozen=True)
class Image:
    """`pixels` is (slices, channels, H, W) in `unit`, which is None where the file states none.

    `files` holds each slice's source.
    """

    pixels: Pixels
    unit: str | None
    files: tuple[Path, ...]
    root: Path = field(default=Path(), repr=False)
    stacks: tuple[Stack, ...] = field(default=(), repr=False)


def read(
    path: PathLike, *, unit: str | None = None, rescale: tuple[float, float] | None = None
) -> Image:
    """Read an image file, a folder with one DICOM series, or a folder of single images.

    `unit` and `rescale`, a slope and an intercept, are for files that state none.
    """
    root = Path(path)
    with discreet():
        stacks = scan(root, Units(unit, rescale)).whole(root)
        stacks = [stack for stack in stacks if stack.modality] or stacks
        if len(stacks) > 1 and any(stack.modality or stack.count > 1 for stack in stacks):
            starts = ", ".join(stack.files[0].name for stack in stacks[:4])
            kind = f"{stacks[0].modality} " * (len({stack.modality for stack in stacks}) == 1)
            raise ToolkitError(
                f"{path} holds {len(stacks)} {kind.lstrip()}series (starting at {starts}).\n"
                "Give a folder with one series."
            )
        shapes = {(stack.channels, *size) for stack in stacks for size, _ in stack.runs}
        if len(shapes) > 1:
            raise ToolkitError(
                f"The slices in {path} differ in size: {sorted(shapes)}.\nRead them file by file."
            )
        pixels = np.empty((sum(stack.count for stack in stacks), *shapes.pop()), np.float32)
        frames = (frame for stack in stacks for frame in stack.frames())
        for target, frame in zip(pixels, frames, strict=True):
            target[:] = frame.values()
    files = tuple(file for stack in stacks for file in stack.sources())
    root = root.parent if is_dicomdir(root) else root
    return Image(pixels, stacks[0].unit, files, root, tuple(stacks))


def write(
    path: PathLike, pixels: ArrayLike, *, like: Image, description: str = "Denoised in Python"
) -> None:
    """Write `pixels` as a new file or folder with the format, type and metadata of `like`.

    Its files are read again, so they must still be there. `description` goes into DICOM.
    """
    array = np.asarray(pixels)
    if array.dtype.kind not in "iuf" or array.squeeze().shape != like.pixels.squeeze().shape:
        raise ToolkitError(
            f"The pixels are {array.dtype} {array.shape}, but the image is {like.pixels.shape}.\n"
            "Give real numbers in its shape."
        )
    images = iter(array.reshape(like.pixels.shape))

    def results(stack: Stack) -> Results:
        for frame in stack.frames():
            with np.errstate(invalid="ignore"):
                change = next(images).astype(np.float32) - frame.values()
            if (padded := frame.padded()) is not None:
                change[padded] = 0
            if not np.isfinite(change).all():
                raise ToolkitError("The pixels hold NaN or infinite values.\nReplace them first.")
            yield frame, frame.changed(change)

    refuse_inside(Path(path), like.root)
    check_same_format(like.root, Path(path), or_folder=False)
    with discreet(), staged(Path(path)) as draft:
        for stack in like.stacks:
            stack.write(
                results(stack), mirror(like.root, draft), Derivation("Denoised", description)
            )
