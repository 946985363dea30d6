"""Tells the artwork of a viewer, which a patient's disc or export often holds, from pictures."""

import re
from collections.abc import Sequence
from pathlib import Path

from toolkit.images.dicom_files import is_dicomdir
from toolkit.images.stack import SMALLEST_SIDE, Stack

PROGRAMS = (".exe", ".dll", ".jar", ".inf", ".ico", ".htm", ".html", ".css", ".js")
WORDS = re.compile(r"(?i)viewer|logo|(?<![a-z])icons?(?![a-z])|splash|banner|autorun|ihe_pdi")


def artwork(
    pictures: Sequence[Stack], root: Path, files: Sequence[Path], *, beside_dicom: bool
) -> set[Stack]:
    """Those of the `pictures` under `root` that are tiny, or belong to a program beside DICOM."""
    homes = {file.parent for file in files if is_dicomdir(file)}
    homes |= {file.parent for file in files if file.suffix.lower() in PROGRAMS} - {root}

    def belongs(file: Path) -> bool:
        return bool(WORDS.search(str(file.relative_to(root))) or homes.intersection(file.parents))

    return {
        picture
        for picture in pictures
        if min(picture.runs[0][0]) < SMALLEST_SIDE or (beside_dicom and belongs(picture.files[0]))
    }
