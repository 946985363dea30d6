"""Finds cases in data as users keep it, and pairs noisy slices with clean ones."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.datasets import pairs
from toolkit.datasets.patients import USUAL_PIXEL_MM, Case, Sample, goes_by
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.images.dicom.series import Series
from toolkit.images.scaling import scale_of
from toolkit.images.scan import Units, scan
from toolkit.images.stack import Stack

ROLE = re.compile(r"(?<![a-z])(?:(low|quarter|qd|noisy)|full|fd|clean)(?![a-z])", re.IGNORECASE)
MAYO_PATIENT = re.compile(r"(?<![A-Za-z\d])L\d{3}(?!\d)")
NOBODY = {"", "anonymous", "anonymized", "anon", "unknown", "removed", "none", "0"}
SAME_PLACE_MM = 0.05
ALIKE = ("Rows", "Columns", "SliceThickness", "ConvolutionKernel")


@dataclass(frozen=True, eq=False)
class _Found:
    stack: Stack
    name: str
    noisy: bool


def find_cases(
    data: PathLike | Sequence[PathLike],
    unit: str | None,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    *,
    may_be_offset: bool = False,
) -> list[Case]:
    """`data` is a file or folder, or a noisy and a clean one. Images without a unit get 0 to 1.

    An offset between the two sides of a pair would be learnt, but can be scored.
    """
    roots = [Path(data)] if isinstance(data, str | os.PathLike) else [Path(each) for each in data]
    if not 1 <= len(roots) <= 2:
        raise ToolkitError(
            "The data is one place, or two.\nGive the noisy one, then the clean one."
        )
    _check_excluded(roots, exclude)
    cases: list[Case] = []
    found: list[_Found] = []
    for root in roots:

        def named(path: Path, root: Path = root) -> str:
            return path.relative_to(root).as_posix() if path != root else root.resolve().name

        def wanted(file: Path) -> bool:
            return not any(goes_by(named(file), name) for name in exclude)

        for place in [root / part for part in include] or [root]:
            listed = scan(place, Units(unit, assumed=True), wanted)
            archives = pairs.archives_among(listed.skipped)
            cases += [pairs.read_archive(file, named(file), unit) for file in archives]
            for stack in listed.whole(place) if listed.failed or not archives else listed.stacks:
                name = named(Path(os.path.commonpath(stack.files)))
                if stack.unit != unit:
                    raise ToolkitError(
                        f"{name} is {stack.modality}, which does not suit a model "
                        f"{'for HU' if unit else 'without a unit'}.\nLeave it out."
                    )
                noisy = root is roots[0] if len(roots) == 2 else _is_noisy(stack, name)
                found.append(_Found(stack, name, noisy))
    clean = [each for each in found if not each.noisy]
    partners = {_partner(each, clean, len(found) == 2): each for each in found if each.noisy}
    if len(partners) < len(found) - len(clean):
        raise ToolkitError("Two noisy series have the same clean partner.\nLeave one of them out.")
    cases += [_case(each, partners.get(each)) for each in clean]
    return [_checked(case, may_be_offset) for case in cases]


def _check_excluded(roots: list[Path], exclude: Collection[str]) -> None:
    """A misspelt name would let a test patient into the training."""
    unknown = set(exclude)
    for root in roots:
        places = (file.relative_to(root).as_posix() for file in root.rglob("*"))
        for place in places if root.is_dir() else [root.resolve().name]:
            if not (unknown := {name for name in unknown if not goes_by(place, name)}):
                return
    if unknown and all(root.exists() for root in roots):
        raise ToolkitError(
            f"The data has no {', '.join(sorted(unknown))} to exclude.\n"
            "Spell it as in the name of its file or folder, or take it out of `exclude`."
        )


def _is_noisy(stack: Stack, name: str) -> bool:
    """By the last such word in its path, or else in its description."""
    description = stack.details().get("SeriesDescription") if isinstance(stack, Series) else None
    words = ROLE.findall(f"{description or ''} {name}")
    return bool(words and words[-1])


def _partner(noisy: _Found, clean: list[_Found], alone: bool) -> _Found:
    """DICOM pairs by geometry, the nearest in the tree first. Other files pair by name."""
    if isinstance(noisy.stack, Series):
        fitting = [each for each in clean if _matches(noisy.stack, each.stack) is not None]
        names = ROLE.sub("", noisy.name), *(ROLE.sub("", each.name) for each in fitting)
        near = [len(os.path.commonprefix([names[0], name])) for name in names[1:]]  # noqa: RUF071
        fitting = [each for each, own in zip(fitting, near, strict=True) if own == max(near)]
        how = "with the same size, thickness, kernel and slice positions"
    else:
        key = ROLE.sub("", noisy.name)
        fitting = [each for each in clean if alone or ROLE.sub("", each.name) == key]
        fitting = [each for each in fitting if _layout(each.stack) == _layout(noisy.stack)]
        how = "of the same name and shape"
    if len(fitting) != 1:
        raise ToolkitError(
            f"{noisy.name} is noisy data, and has {len(fitting) or 'no'} clean partners {how}.\n"
            "Give it exactly one, or leave it out with `exclude`."
        )
    return fitting[0]


def _layout(stack: Stack) -> object:
    return stack.runs, stack.channels


def _matches(noisy: Series, clean: Stack) -> list[int] | None:
    """For each clean frame the noisy one at its place, if the two series cover the same places."""
    if not isinstance(clean, Series) or _layout(noisy) != _layout(clean):
        return None
    ours, theirs = (sorted(_places(series)) for series in (noisy, clean))
    if any(abs(a[0] - b[0]) > SAME_PLACE_MM for a, b in zip(ours, theirs, strict=True)):
        return None
    a, b = noisy.details(), clean.details()
    if any(a.get(key) != b.get(key) for key in ALIKE):
        return None
    return [mine[2] for _, mine in sorted((b[2], a) for a, b in zip(ours, theirs, strict=True))]


def _places(series: Series) -> list[tuple[float, int, int]]:
    frames = [(h.position_mm, h.number) for h in series.headers for _ in range(h.kind.frames)]
    return [(*frame, index) for index, frame in enumerate(frames)]


def _case(clean: _Found, noisy: _Found | None) -> Case:
    stack, order = clean.stack, None
    marks = set()
    if isinstance(stack, Series):
        if (patient := str(stack.details().get("PatientID") or "")).lower() not in NOBODY:
            marks.add(hashlib.sha256(patient.encode()).hexdigest())
        if noisy and isinstance(noisy.stack, Series):
            order = _matches(noisy.stack, stack)
    pixel_mm = stack.spacing_mm() or USUAL_PIXEL_MM
    scale = scale_of(stack)

    def read(index: int) -> Sample:
        number, channel = divmod(index, stack.channels)
        low = full = scale.model_input(stack.frame(number), number)[channel]
        if noisy is not None:
            frame = noisy.stack.frame(number if order is None else order[number])
            low = scale.model_input(frame, number)[channel]
        return Sample(low, full, pixel_mm)

    return Case(clean.name, stack.count * stack.channels, noisy is not None, frozenset(marks), read)


def _checked(case: Case, may_be_offset: bool) -> Case:
    if case.paired:
        pairs.check_aligned(case, may_be_offset=may_be_offset)
    middle = case.read(case.count // 2).full
    marks = {hashlib.sha256(middle.tobytes()).hexdigest(), *MAYO_PATIENT.findall(case.name)}
    return replace(case, marks=case.marks | marks)
