"""Feature maps as tables of pixels, and layers that run over them a group of rows at a time.

A table is (rows, C). Its layout, an (N, H, W) array known in advance, gives each pixel's row. A
layer gathers the rows it needs and leaves its results in whatever order suits it, so shifts,
windows, tiles and their inverses cost one Gather. Row 0 is zeros, for padding.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn

from toolkit.compiler.passes.cpu.loops import DOMAIN, PICK, STACK

Layout = NDArray[np.int64]
Store = Callable[[Tensor, int], Tensor] | None
"""Converts results, given their channels' axis, for their only reader while they are in cache."""

# A group's intermediates then stay in one core's cache.
GROUP_PIXELS = 2048

_serials = itertools.count()


def in_groups(items: NDArray[np.int64], pixels_each: float) -> Layout:
    """Split (n, ...) into (groups, size, ...), filled up with as few zeros in front as may be."""
    # An even number keeps two cores busy. With an odd size, rows do not compete for a cache set.
    fewest = 2 * math.ceil(len(items) * pixels_each / GROUP_PIXELS / 2)
    splits = [(n, math.ceil(len(items) / n) | 1) for n in range(fewest, fewest * 5 // 4 + 3, 2)]
    groups, size = min(splits, key=math.prod)
    filler = np.zeros((groups * size - len(items), *items.shape[1:]), items.dtype)
    return np.concatenate([filler, items]).reshape(groups, size, *items.shape[1:])


def as_index(rows: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(rows, np.int32))


def gather(table: Tensor, index: Tensor) -> Tensor:
    """Return the rows that `index` names, as (*index.shape, C)."""
    return nn.functional.embedding(index, table)


def map_groups(body: Callable[..., Tensor], *indices: Tensor, store: Store = None) -> Tensor:
    """Call `body` on each group of the constant `indices`; join the results (..., C) as rows."""

    def rows_of(*group: Tensor) -> Tensor:
        return body(*group) if store is None else store(body(*group), -1)

    if not torch.onnx.is_in_onnx_export():
        return torch.cat([rows_of(*group) for group in zip(*indices, strict=True)]).flatten(0, -2)
    # One group is traced between markers, which `export.loops` turns into a Loop.
    rows = rows_of(*(_marker(PICK, index, index.shape[1:]) for index in indices))
    return _marker(STACK, rows, (len(indices[0]), *rows.shape)).flatten(0, -2)


def table_of(*rows: Tensor) -> Tensor:
    """Put the row of zeros before `rows`."""
    zeros = torch.from_numpy(np.zeros((1, rows[0].shape[1]), np.float32))  # exports as a constant
    return torch.cat([zeros.to(rows[0].dtype), *rows])


def raster(shape: tuple[int, ...]) -> Layout:
    """The layout of a table that holds its (N, H, W) pixels line by line."""
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def patches(layout: Layout, step: int, margin: int = 0) -> Layout:
    """Cut (N, H, W) into patches of `step`, each with a `margin`. Beyond the image are zeros.

    Returns (N, H / step, W / step, rows in a patch).
    """
    below, beside = (margin + -side % step for side in layout.shape[1:])
    padded = np.pad(layout, ((0, 0), (margin, below), (margin, beside)))
    views = sliding_window_view(padded, (step + 2 * margin,) * 2, (1, 2))[:, ::step, ::step]
    return views.reshape(*views.shape[:3], -1)


def layout_after(pixels: NDArray[np.int64], shape: tuple[int, ...]) -> Layout:
    """The layout of a table that holds `pixels`, numbered as by `raster`, in that order."""
    rows = np.zeros(math.prod(shape) + 1, np.int64)
    rows[pixels.ravel()] = np.arange(1, pixels.size + 1)
    return rows[1:].reshape(shape)


def _marker(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Without a serial number, the exporter would merge the markers of layers with equal indices.
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", (x,), {"serial": next(_serials)}, dtype=x.dtype, shape=shape, version=1
    )
