"""Tells by its pixels what a file holds: a picture, labels, or CT that does not say so."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import GENERAL_MODEL
from toolkit.errors import ToolkitError
from toolkit.images import regions
from toolkit.images.stack import Frame, Pixels, Skip, Stack
from toolkit.spec import FLOOR_HU

# Fewer distinct values than this make a mask, unless they are counts of photons.
FEWEST_LEVELS = 12
# Labels have at most this share of pixels without an equal neighbour, among those at an edge.
# Even blurred pictures of 8 bits have nearly twice as many.
LONE_SHARE = 0.03
# So many pixels at an edge are enough to tell that.
ENOUGH_EDGES = 2**16
# The limits of six classes: padding, air, lung, values that few tissues have, soft tissue, bone.
CLASSES_HU = (-np.inf, -1023.5, -900, -500, -180, 130, np.inf)
SAMPLED_EVERY = 4
LABELS = "a mask or labels, not a picture"


@dataclass
class Channel:
    """What is known of one channel so far. `background` counts those of `zeros` in solid areas."""

    low: float = np.inf
    high: float = -np.inf
    pixels: int = 0
    zeros: int = 0
    background: int = 0
    edges: int = 0
    lone: int = 0
    levels: set[float] = field(default_factory=set)

    def add(self, plane: Pixels) -> None:
        low, high = regions.ends(plane)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.pixels += plane.size
        if (zero := plane == 0).any():
            self.zeros += int(np.count_nonzero(zero))
            self.background += int(np.count_nonzero(regions.background(zero)))
        if self.edges < ENOUGH_EDGES or self.is_flat:
            edges, lone = regions.edges(plane)
            self.edges, self.lone = self.edges + edges, self.lone + lone
        if len(self.levels) < FEWEST_LEVELS:
            self.levels.update(np.unique(plane[~np.isnan(plane)])[:FEWEST_LEVELS].tolist())

    @property
    def is_flat(self) -> bool:
        """It is made of areas of one value each, so it has no noise."""
        return self.lone <= LONE_SHARE * self.edges

    @property
    def is_labels(self) -> bool:
        return (self.is_flat or len(self.levels) == 2) and self.low >= -1


@dataclass
class Statistics:
    """`channels` is keyed by a frame's own channel, and by the channel within the frame.

    `classes` counts pixels in `CLASSES_HU`: as they are, and as if they were HU + 1024.
    """

    channels: dict[tuple[int, int], Channel] = field(default_factory=lambda: defaultdict(Channel))
    classes: NDArray[Any] = field(default_factory=lambda: np.zeros((2, len(CLASSES_HU) - 1)))
    is_bytes: bool = False
    is_float: bool = False

    def add(self, frame: Frame, frame_channel: int, *, classify: bool) -> None:
        values = frame.values()
        if (padded := frame.padded()) is not None:
            values[padded] = np.nan
        for number, plane in enumerate(values):
            self.channels[frame_channel, number].add(plane)
        kind = frame.stored.dtype
        self.is_bytes = kind == np.uint8 and (frame.slope, frame.intercept) == (1, 0)
        self.is_float = kind.kind == "f"
        if classify and not self.is_bytes:
            some = values[:, ::SAMPLED_EVERY, ::SAMPLED_EVERY]
            self.classes += [np.histogram(x, CLASSES_HU)[0] for x in (some, some + FLOOR_HU)]

    @property
    def low(self) -> float:
        return min(channel.low for channel in self.channels.values())

    @property
    def high(self) -> float:
        return max(channel.high for channel in self.channels.values())

    @property
    def levels(self) -> int:
        return len(set().union(*(channel.levels for channel in self.channels.values())))

    @property
    def is_labels(self) -> bool:
        return self.low < self.high and all(channel.is_labels for channel in self.channels.values())

    @property
    def could_be_hu(self) -> bool:
        """It has air or padding, and tissue above water."""
        padding, air, *_ = self.classes[0]
        reaches = -3100 <= self.low <= -900 and 100 <= self.high <= 32767
        return reaches or bool(padding + air and self.high >= 20 and self._has_body(0))

    @property
    def could_be_hu_plus_1024(self) -> bool:
        _, air, lung, *others = self.classes[1]
        return bool(air + lung > 0.02 * sum(others) and air > 0.1 * lung and self._has_body(1))

    def _has_body(self, row: int) -> bool:
        """Most of what is denser than lung is fat and soft tissue."""
        *_, between, soft, bone = self.classes[row]
        return bool(soft > between + bone and soft > 4 * between)


def measure(stack: Stack) -> Statistics:
    """Read it through."""
    found = Statistics()
    for index, frame in enumerate(stack.frames()):
        found.add(
            frame,
            stack.frame_channels[index] if stack.frame_channels else 0,
            classify=not stack.modality,
        )
    return found


def check_picture(stack: Stack, found: Statistics, *, model_named: bool) -> None:
    """For images without a unit. Naming a model settles what their values leave open."""
    if stack.may_be_labels and not stack.denoised_before and found.is_labels:
        raise Skip(LABELS)
    if model_named or stack.modality:
        return
    if found.levels < FEWEST_LEVELS and not stack.denoised_before:
        raise Skip("so few values that it is a mask or labels; name a --model if it is not")
    if (offset := found.could_be_hu_plus_1024) or found.could_be_hu:
        meaning, step = ("HU + 1024", " --rescale 1 -1024") if offset else ("HU", "")
        raise ToolkitError(
            f"{stack.files[0]} states no unit, and its values from {found.low:g} to {found.high:g} "
            f"could be {meaning}.\nAdd --unit HU{step} if it is CT, or --model {GENERAL_MODEL}."
        )


def check_ct(stack: Stack, *, rescaled: bool) -> Statistics | None:
    """For images in HU. It stops at noise in air, usually at once, and then returns nothing."""
    if not stack.may_be_labels or stack.denoised_before:
        return None
    found = Statistics()
    for frame in stack.frames():
        found.add(frame, 0, classify=True)
        if found.low < -200 and not any(c.is_flat for c in found.channels.values()):
            return None
    # A folder's --rescale moves its masks too.
    start = stack.rescale[1] if rescaled else 0
    flat = found.levels < FEWEST_LEVELS or all(c.is_flat for c in found.channels.values())
    if flat and start - 1 <= found.low < found.high:
        raise Skip(LABELS)
    if not (rescaled or stack.modality) and found.could_be_hu_plus_1024:
        raise ToolkitError(
            f"The values of {stack.files[0]} look like HU + 1024: air is near 0, and tissue near "
            "1000.\nAdd --rescale 1 -1024, or --rescale 1 0 if they are HU as they are."
        )
    return found
