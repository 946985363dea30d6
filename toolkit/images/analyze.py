"""A .hdr file with its .img: Analyze 7.5, or NIfTI in two files."""

from pathlib import Path

import nibabel

from toolkit.files import companions
from toolkit.images import nifti
from toolkit.images.stack import Skip, Stack


def open_stack(path: Path) -> Stack:
    """`path` is either file."""
    files = companions(path)
    header = nifti.read_header(files[0], (*nifti.UNUSED, nibabel.Spm99AnalyzeHeader))
    if header is None:
        raise Skip("not the header of an Analyze or NIfTI volume")
    if len(files) < 2 or ".img" not in files[1].name.lower():
        raise ValueError("the .img file with its voxels is missing")
    stack = nifti.volume(files[1], header, int(header["vox_offset"]))
    stack.files, stack.holder = tuple(files), 1
    return stack
