"""NIfTI-1 and 2. A frame is a plane of the first two axes, with the first as its columns."""

import math
from pathlib import Path
from typing import Any

import nibabel

from toolkit.images.raw import RawStack, opened
from toolkit.images.stack import STAMP, Skip, Stack, check_limits

MM = {"meter": 1000, "micron": 0.001}


def open_stack(path: Path) -> Stack:
    zipped = path.suffix.lower() == ".gz"
    with opened(path, "rb", zipped=zipped) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    # Each version has a field that nothing uses.
    kind: Any
    for kind, unused in ((nibabel.Nifti2Header, "unused_str"), (nibabel.Nifti1Header, "db_name")):
        if kind.may_contain_header(start):
            header = kind(start[: kind.sizeof_hdr], check=False)
            spare = header[unused].item(), kind.template_dtype.fields[unused][1]
            break
    else:
        raise ValueError("it has no NIfTI header")
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise Skip("complex or colour voxels")
    if header["intent_code"]:
        raise Skip("labels, vectors or statistics, not an image")
    columns, rows, *others = (*map(int, header.get_data_shape()), 1)
    count, first = math.prod(others), int(header["vox_offset"]) or kind.single_vox_offset
    check_limits(path, count, 1, (rows, columns), dtype.itemsize)
    length = rows * columns * dtype.itemsize
    if first < kind.sizeof_hdr or (not zipped and path.stat().st_size < first + count * length):
        raise ValueError("it is not as long as its header says")
    slope, intercept = header.get_slope_inter()
    return RawStack(
        files=(path,),
        runs=[((rows, columns), count)],
        pixel_mm=float(header["pixdim"][1]) * MM.get(header.get_xyzt_units()[0], 1),
        rescale=(slope or 1, intercept or 0),
        denoised_before=spare[0] == STAMP,
        offsets=range(first, first + count * length, length),
        dtype=dtype,
        compressed=zipped,
        stamps={} if spare[0] else {spare[1]: STAMP},
    )
