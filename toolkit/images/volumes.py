"""NIfTI, Analyze and MGH. A frame is a plane of the first two axes, the first as its columns."""

import math
import re
from pathlib import Path
from typing import Any

import nibabel
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from toolkit.files import companions
from toolkit.images.raw import RawStack, opened
from toolkit.images.stack import STAMP, Skip, Stack, check_limits

# By the code of the unit of length: metres and microns.
MM = {1: 1000, 3: 0.001}
# Each version has a field that nothing uses.
UNUSED = {nibabel.Nifti2Header: "unused_str", nibabel.Nifti1Header: "db_name"}
# The format cannot say so, but dcm2niix and BIDS name them like this.
PHASE = re.compile(r"_(ph|part-phase|phasediff|phase[12]?)[._]")


def open_nifti(path: Path) -> Stack:
    if (header := _read_header(path)) is None:
        raise ValueError("it has no NIfTI header")
    first = int(header["vox_offset"]) or header.single_vox_offset
    if first < header.sizeof_hdr:
        raise ValueError("it is not as long as its header says")
    stack, field = _volume(path, header, first), UNUSED[type(header)]
    spare = header[field].item()
    stack.denoised_before = spare == STAMP
    stack.stamps = {} if spare else {header.template_dtype.fields[field][1]: STAMP}
    return stack


def _read_header(path: Path, kinds: Any = UNUSED) -> Any:
    """Of the first of nibabel's `kinds` that fits, if any does."""
    with opened(path, "rb", zipped=_is_zipped(path)) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    fitting = (kind for kind in kinds if kind.may_contain_header(start))
    return next((kind(start[: kind.sizeof_hdr], check=False) for kind in fitting), None)


def _volume(path: Path, header: Any, first: int) -> RawStack:
    """The voxels that one of nibabel's headers describes, from the byte `first` of `path` on."""
    dtype, zipped = header.get_data_dtype(), _is_zipped(path)
    if dtype.kind not in "iuf":
        raise Skip("complex or colour voxels")
    if header.get("intent_code"):
        raise Skip("labels, vectors or statistics, not an image")
    if PHASE.search(path.name):
        raise Skip("a phase image by its name, whose values wrap")
    columns, rows, *others = (*map(int, header.get_data_shape()), 1)
    count = math.prod(others)
    check_limits(path, count, 1, (rows, columns), dtype.itemsize)
    length = rows * columns * dtype.itemsize
    if first < 0 or (not zipped and path.stat().st_size < first + count * length):
        raise ValueError("it is not as long as its header says")
    slope, intercept = header.get_slope_inter()
    return RawStack(
        files=(path,),
        runs=[((rows, columns), count)],
        pixel_mm=float(header.get_zooms()[0]) * MM.get(int(header.get("xyzt_units", 0)) & 7, 1),
        rescale=(slope or 1, intercept or 0),
        # After space and time, the fifth axis holds channels.
        frame_channels=[index // math.prod(others[:2]) for index in range(count)],
        offsets=range(first, first + count * length, length),
        dtype=dtype,
        compressed=zipped,
    )


def _is_zipped(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def open_analyze(path: Path) -> Stack:
    """A .hdr file with its .img, which may also be NIfTI. `path` is either."""
    files = companions(path)
    header = _read_header(files[0], (*UNUSED, nibabel.Spm99AnalyzeHeader))
    if header is None:
        raise Skip("not the header of an Analyze or NIfTI volume")
    if len(files) < 2 or ".img" not in files[1].name.lower():
        raise ValueError("the .img file with its voxels is missing")
    stack = _volume(files[1], header, int(header["vox_offset"]))
    stack.files, stack.holder = tuple(files), 1
    return stack


def open_mgh(path: Path) -> Stack:
    with opened(path, "rb", zipped=_is_zipped(path)) as file:
        header = MGHHeader(file.read(DATA_OFFSET))
    return _volume(path, header, DATA_OFFSET)
