"""FreeSurfer's .mgh and .mgz."""

from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from toolkit.images import nifti
from toolkit.images.raw import opened
from toolkit.images.stack import Stack


def open_stack(path: Path) -> Stack:
    with opened(path, "rb", zipped=path.suffix.lower() == ".mgz") as file:
        header = MGHHeader(file.read(DATA_OFFSET))
    return nifti.volume(path, header, DATA_OFFSET)
