"""Chooses the kernel for each group, and lays its weights out."""

import math
from dataclasses import dataclass, replace

import numpy as np

from toolkit.compiler.native import graph
from toolkit.compiler.native.fusion import Group
from toolkit.compiler.native.graph import Array, Node, Pair
from toolkit.compiler.native.layers import merge_groups
from toolkit.compiler.native.steps import ZEROS, Read, Step, round_up
from toolkit.kernels.cpu import pixelwise, task
from toolkit.kernels.cpu.conv import DirectConvolution, Geometry, NarrowConvolution
from toolkit.kernels.cpu.matmul import MOST_INT16_DEPTH, MOST_ROWS
from toolkit.kernels.cpu.swin import SwinBlock
from toolkit.kernels.cpu.winograd import WinogradConvolution
from toolkit.runtimes.processor import InstructionSet

MOST_NARROW_OUTPUTS = 4
# With fewer channels, Winograd's transforms and int16's scaling cost more than they save.
FEWEST_FOR_WINOGRAD, FEWEST_FOR_INT16, FEWEST_FOR_INT16_1X1 = 8, 32, 128
# The side of a Winograd tile, by the taps along it.
TILES = {1: 1, 2: 3, 3: 4, 4: 3, 5: 4, 6: 3, 7: 2}
# Larger transforms than this magnify the rounding of int16 too much.
MOST_INT16_POINTS = 6
# Rounding grows with the root of the channels that share a scale.
SEGMENT = 32
# Weights beyond this size leave a core's cache, so more tiles share each pass over them.
CACHED_WEIGHT_BYTES = 400_000
SMALL_BLOCK, LARGE_BLOCK = 24, 48


@dataclass(frozen=True)
class Options:
    """Each choice trades rounding for speed."""

    isa: InstructionSet
    int16_convolutions: bool = False
    int16_swin: bool = False
    winograd: bool = True


def takes_epilogue(node: Node) -> bool:
    if isinstance(node, graph.Conv):
        return node.shape.channels > MOST_NARROW_OUTPUTS
    return isinstance(node, graph.Resample | graph.Sum)


def lower(group: Group, options: Options) -> Step:
    match node := group.producer:
        case None:
            return _elementwise(group, options.isa)
        case graph.Conv() if not takes_epilogue(node):
            return _narrow_convolution(node, options.isa)
        case graph.Conv():
            return _convolution(node, group, options)
        case graph.Resample():
            return _resampling(node, group)
        case graph.Sum():
            return _summation(node, group)
        case graph.Swin():
            return _swin(node, options)
    channels = tuple(part.shape.channels for part in node.inputs)
    kernel = pixelwise.Concatenation(channels, tuple(map(_pitch, node.inputs)))
    parts = [_read(part, node.shape.height, node.shape.width) for part in node.inputs]
    return _step(kernel, node, parts)


def _step(kernel: task.Kernel, output: Node, reads: list[Read], *constants: Array) -> Step:
    order, cycles = np.arange(output.shape.height), output.shape.channels * (len(reads) + 1) / 4
    return Step(kernel, output, order, reads, list(constants), cycles=cycles)


def _as_view(node: Node) -> graph.View:
    return node if isinstance(node, graph.View) else graph.View(node.shape, (node,))


def _pitch(node: Node) -> int:
    """The words from one of its pixels to the next. A single column is broadcast."""
    view = _as_view(node)
    return view.step[1] * view.inputs[0].shape.channels * (node.shape.width > 1)


def _read(node: Node, height: int, width: int, *, broadcast: bool = False) -> Read:
    """So many rows and columns of `node`, which may be more than it has."""
    view, wanted = _as_view(node), np.arange(height)
    (source,), (top, left, channel) = view.inputs, view.start
    wanted *= not broadcast or node.shape.height > 1
    rows = top + wanted * view.step[0]
    rows[(rows < 0) | (rows >= source.shape.height) | (wanted >= node.shape.height)] = ZEROS
    offset = left * source.shape.channels + channel
    pitch = _pitch(node) if broadcast else view.step[1] * source.shape.channels
    return Read(source, rows, offset, offset + (width - 1) * pitch + node.shape.channels)


def _with_epilogue(step: Step, group: Group) -> Step:
    """Give the step's kernel the group's elementwise operators, and the step their operands."""
    terms: list[task.Result | task.Constant | task.Pixel | task.Function] = []
    places: dict[Node, int] = {}
    height, width = map(round_up, group.output.shape[:2], step.tile)

    def place(node: Node) -> int:
        if node not in places:
            per_channel = node.shape.channels == group.output.shape.channels
            if node is group.producer:
                terms.append(task.Result())
            elif node in group.epilogue:
                assert isinstance(node, graph.Pointwise)
                terms.append(task.Function(node.function, tuple(map(place, node.inputs))))
            elif isinstance(node, graph.Constant):
                terms.append(task.Constant(len(step.constants), node.shape.channels > 1))
                step.constants.append(node.values)
            else:
                pitch = _pitch(node)
                per_channel &= bool(pitch) or node.shape.channels > 1
                terms.append(task.Pixel(len(step.reads), pitch, per_channel))
                step.reads.append(_read(node, height, width, broadcast=True))
            places[node] = len(terms) - 1
        return places[node]

    place(group.output)
    step.kernel = replace(step.kernel, epilogue=tuple(terms))  # type: ignore[type-var]
    step.cycles += len(terms) * group.output.shape.channels / 16
    return step


def _elementwise(group: Group, isa: InstructionSet) -> Step:
    channels = group.output.shape.channels
    operands = {x for node in group.epilogue for x in node.inputs}.difference(group.epilogue)
    flat = all(x.shape[1:] == (1, 1) or _pitch(x) == x.shape.channels == channels for x in operands)
    step = _step(pixelwise.Elementwise(channels, flat, ()), group.output, [])
    step.tile = (1, isa.lanes // math.gcd(isa.lanes, channels) if flat else 1)
    return _with_epilogue(step, group)


def _resampling(node: graph.Resample, group: Group) -> Step:
    (source,), channels, taps = node.inputs, node.shape.channels, node.rows.sources.shape[1]
    skips = np.repeat(node.skips, taps) if np.ndim(node.skips) else 0
    words = math.prod(source.shape[1:])
    read = Read(source, node.rows.sources.ravel(), skips * channels, words, taps, taps)
    places = (node.columns.sources * channels).astype(np.int32)
    weights = [w.astype("f4") for w in (node.columns.weights, node.rows.weights) if w is not None]
    step = _step(pixelwise.Resampling(channels, taps, ()), group.output, [read], places, *weights)
    return _with_epilogue(step, group)


def _summation(node: graph.Sum, group: Group) -> Step:
    height, width, channels = (source := node.inputs[0]).shape
    of_rows = height != node.shape.height
    count = height if of_rows else width
    read = replace(_read(source, height, width), span=count if of_rows else 1)
    step = _step(pixelwise.Summation(channels, of_rows, count, ()), group.output, [read])
    step.cycles *= count
    return _with_epilogue(step, group)


def _geometry(node: graph.Conv) -> Geometry:
    inputs, (_, _, down, across) = tuple(x.shape.channels for x in node.inputs), node.weight.shape
    return Geometry(inputs, node.shape.channels, (down, across), node.stride, node.dilation)


def _patches(node: graph.Conv, tile: Pair) -> list[Read]:
    spans = [(node.weight.shape[2 + i] - 1) * node.dilation[i] + 1 for i in (0, 1)]
    height, width = (
        (round_up(node.shape[i], tile[i]) - 1) * node.stride[i] + spans[i] for i in (0, 1)
    )
    return [
        replace(_read(x, height, width), stride=node.stride[0], span=spans[0]) for x in node.inputs
    ]


def _narrow_convolution(node: graph.Conv, isa: InstructionSet) -> Step:
    geometry, tile = _geometry(node), (1, isa.lanes // node.shape.channels)
    weight = geometry.flatten(merge_groups(node.weight, node.groups)).astype(np.float32)
    step = _step(NarrowConvolution(geometry), node, _patches(node, tile), weight)
    return replace(step, tile=tile, cycles=step.cycles + weight.size / isa.lanes)


def _convolution(node: graph.Conv, group: Group, options: Options) -> Step:
    geometry, lanes = _geometry(node), options.isa.lanes
    inputs, outputs, (down, across) = sum(geometry.inputs), geometry.outputs, geometry.taps
    narrowest, pointwise = min(inputs, outputs), down == across == 1
    if node.exact or node.stride != (1, 1) or max(down, across) not in TILES:
        return _direct_convolution(node, group, options.isa)
    divisors = (n for n in range(node.groups, 1, -1) if node.groups % n == 0)
    groups = next((n for n in divisors if not outputs // n % lanes and not inputs // n % 2), 1)
    tile = TILES[down], TILES[across]
    kernel = WinogradConvolution(geometry, groups, tile, SMALL_BLOCK, False, 1, ())
    fits = inputs <= MOST_INT16_DEPTH and max(kernel.points) <= MOST_INT16_POINTS
    wide = narrowest >= (FEWEST_FOR_INT16_1X1 if pointwise else FEWEST_FOR_INT16)
    if options.int16_convolutions and fits and wide:
        depth = inputs // groups
        sizes = (n for n in range(SEGMENT, SEGMENT // 3, -2) if depth % n == 0)
        kernel = replace(kernel, int16=True, segments=depth // next(sizes, depth))
    # A 1x1 convolution has no products to save, and gains only from int16 or from its groups.
    gains = (kernel.int16 or groups > 1) if pointwise else options.winograd
    if not gains or narrowest < FEWEST_FOR_WINOGRAD:
        return _direct_convolution(node, group, options.isa)
    parts = np.split(node.weight, groups)
    weight = np.vstack([merge_groups(part, node.groups // groups) for part in parts])
    constants = kernel.pack(weight, options.isa)
    if constants[0].nbytes > CACHED_WEIGHT_BYTES:
        kernel = replace(kernel, block=LARGE_BLOCK)
    step = _step(kernel, group.output, _patches(node, kernel.period), *constants)
    step.tile, step.fewest_pixels = kernel.period, 2 * kernel.block * math.prod(tile)
    step.cycles += constants[0].size / math.prod(tile) / lanes / 1.5
    return _with_epilogue(step, group)


def _direct_convolution(node: graph.Conv, group: Group, isa: InstructionSet) -> Step:
    kernel, tile = DirectConvolution(_geometry(node), ()), (1, MOST_ROWS)
    weight = kernel.pack(merge_groups(node.weight, node.groups), isa)
    step = _step(kernel, group.output, _patches(node, tile), weight)
    step.tile, step.fewest_pixels = tile, 2 * LARGE_BLOCK
    step.cycles += weight.size / isa.lanes / 2
    return _with_epilogue(step, group)


def _swin(node: graph.Swin, options: Options) -> Step:
    (height, width, channels), hidden = node.shape, len(node.layers[2][1])
    kernel = SwinBlock(
        channels, len(node.position), hidden, node.window, node.shift, node.eps, options.int16_swin
    )
    rolled = np.roll(np.arange(height), -node.shift)
    read = Read(node.inputs[0], rolled, 0, width * channels)
    constants = kernel.pack(node.layers, node.position, options.isa)
    cycles = sum(weight.size for weight, _ in node.layers) / options.isa.lanes / 2
    return Step(kernel, node, rolled, [read], constants, (node.window, node.window), cycles)
