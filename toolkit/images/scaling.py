"""How a model sees a stack: which values are its 0 and 1, and which pixels it leaves alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from toolkit.images import regions
from toolkit.images.contents import Channel, Statistics, measure
from toolkit.images.stack import PADDING, Frame, Pixels, Stack

# Floats whose extremes lie here are taken to be on the model's scale already, with some noise.
SCALED_LOW, SCALED_HIGH = (-1, 0.75), (0.25, 2)
# Beside an empty background, zeros that are this rare are holes in its mask, and not noise.
HOLE_SHARE = 0.02


@dataclass(frozen=True)
class Window:
    """Of one channel. Unless `keeps` is None, outliers and what it names count as padding."""

    zero: float
    one: float
    keeps: Literal["outliers", "background", "zeros", "everything"] | None = None

    def apply(self, plane: Pixels) -> None:
        zero = plane == 0
        plane -= np.float32(self.zero)
        plane /= np.float32(self.one - self.zero)
        if self.keeps is None:
            return
        kept = (plane < SCALED_LOW[0]) | (plane > SCALED_HIGH[1]) | (self.keeps == "everything")
        if self.keeps in ("background", "zeros"):
            kept |= zero if self.keeps == "zeros" else regions.background(zero)
        plane[kept] = PADDING


@dataclass(frozen=True)
class Scale:
    """`windows` is keyed like the channels of `Statistics`. Images in HU need none."""

    windows: dict[tuple[int, int], Window] = field(default_factory=dict)
    frame_channels: Sequence[int] = ()

    def model_input(self, frame: Frame, index: int) -> Pixels:
        """Padding may have any value; a model knows it by a low one."""
        values = frame.values()
        for window, plane in self._paired(values, index):
            window.apply(plane)
        if (padded := frame.padded()) is not None:
            np.copyto(values, PADDING, where=padded)
        return values

    def physical(self, change: Pixels, index: int) -> Pixels:
        """Turn a change that the model made into the stack's unit, in place."""
        for window, plane in self._paired(change, index):
            plane *= np.float32(window.one - window.zero)
        return change

    def _paired(self, planes: Pixels, index: int) -> Iterable[tuple[Window, Pixels]]:
        frame_channel = self.frame_channels[index] if self.frame_channels else 0
        return [
            (self.windows[frame_channel, i], plane)
            for i, plane in enumerate(planes)
            if self.windows
        ]


def scale_of(stack: Stack) -> Scale:
    """For a stack of which every pixel counts, as in training."""
    return (
        Scale() if stack.unit else Scale(_windows(stack, measure(stack), 1), stack.frame_channels)
    )


def to_denoise(stack: Stack, found: Statistics, model_channels: int) -> Scale:
    """It keeps hot pixels, an empty background, opacity and channels of labels as they are."""
    windows = _windows(stack, found, model_channels)
    for key, channel in found.channels.items():
        holes, filled = channel.zeros - channel.background, channel.pixels - channel.zeros
        window = replace(windows[key], keeps="outliers")
        is_labels = stack.may_be_labels and model_channels == 1 and channel.is_labels
        if is_labels or (stack.alpha and key[1] == stack.channels - 1):
            window = replace(window, keeps="everything")
        elif channel.background and model_channels == 1:
            all_zeros = channel.low >= 0 and holes <= HOLE_SHARE * filled
            window = replace(window, keeps="zeros" if all_zeros else "background")
        windows[key] = window
    return Scale(windows, stack.frame_channels)


def of_ct(found: Statistics | None) -> Scale:
    """An empty mask cannot be told from a blank image, so both stay as they are."""
    if found is None or found.low < found.high:
        return Scale()
    return Scale(dict.fromkeys(found.channels, Window(0, 1, "everything")))


def _windows(stack: Stack, found: Statistics, model_channels: int) -> dict[tuple[int, int], Window]:
    """A channel has one window in all its frames. A model for colour sees all through one."""
    together = Channel(found.low, found.high)
    return {
        key: _window(stack, found, channel if model_channels == 1 else together)
        for key, channel in found.channels.items()
    }


def _window(stack: Stack, found: Statistics, channel: Channel) -> Window:
    low, high = channel.low, channel.high
    scaled = SCALED_LOW[0] <= low <= SCALED_LOW[1] and SCALED_HIGH[0] <= high <= SCALED_HIGH[1]
    if found.is_bytes:
        low, high = 0, 255
    elif low > high or (found.is_float and scaled):
        low, high = 0, 1
    elif low == high:
        high += max(abs(low), 1)
    return Window(high, low) if stack.inverted else Window(low, high)
