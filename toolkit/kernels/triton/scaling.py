"""What `Contract` does before and after a network, as one kernel each."""

import triton
import triton.language as tl
from torch import Tensor

from toolkit.kernels.triton.launch import Launch, Tile
from toolkit.networks.contract import Contract
from toolkit.spec import PADDING_BELOW_HU

TILES = [Tile({"PIXELS": 256}, warps=8), Tile({"PIXELS": 256}, warps=4)]


def prepare(image: Tensor, contract: Contract) -> Launch:
    """Scale a float32 (N, C, H, W) image, fill its padding, and mirror it to the network's size."""
    n, c, h, w = image.shape
    padded = image.new_empty((n, c, contract.padded(h), contract.padded(w)))
    constants = _constants(contract) | {"BLACK": float(contract.black)}
    return _launch(_prepare, (image,), padded, padded, constants)


def finish(image: Tensor, output: Tensor, contract: Contract) -> Launch:
    """Give `image` the change that the network made, whose `output` has the padded size."""
    constants = _constants(contract) | {"NOISE": contract.spec.predicts_noise}
    return _launch(_finish, (image, output), output, image.new_empty(image.shape), constants)


def _constants(contract: Contract) -> dict[str, float]:
    names = "LOW", "HIGH", "OFFSET", "SCALE", "PADDING"
    values = contract.low, contract.high, contract.offset, contract.scale, PADDING_BELOW_HU
    return dict(zip(names, map(float, values), strict=True))


def _launch(
    kernel: object,
    inputs: tuple[Tensor, ...],
    padded: Tensor,
    target: Tensor,
    constants: dict[str, float],
) -> Launch:
    def programs(tile: Tile) -> int:
        return int(triton.cdiv(target.numel(), tile.sizes["PIXELS"]))

    sizes = (*inputs[0].shape[2:], *padded.shape[2:], target.numel())
    return Launch(kernel, programs, (*inputs, *sizes, target), constants, TILES)


@triton.jit(do_not_specialize=["height", "width", "tall", "wide", "count"])
def _prepare(
    image: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    tall: tl.int32,
    wide: tl.int32,
    count: tl.int32,
    target: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE: tl.constexpr,
    PADDING: tl.constexpr,
    BLACK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    plane, y, x = place // wide // tall, place // wide % tall, place % wide
    y, x = tl.minimum(y, 2 * height - 2 - y), tl.minimum(x, 2 * width - 2 - x)
    centre = image + ((plane * height + y) * width + x)
    value = tl.load(centre, place < count, 0.0)
    padding = value < PADDING
    scaled = _scaled(tl.where(padding, BLACK, value), LOW, HIGH, OFFSET, SCALE)
    if tl.max(padding.to(tl.int32)) > 0:
        total, found = tl.zeros((PIXELS,), tl.float32), tl.zeros((PIXELS,), tl.float32)
        for dy in range(-4, 5):
            for dx in tl.static_range(-4, 5):
                inside = (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
                near = tl.load(centre + (dy * width + dx), padding & inside, 2 * PADDING)
                total += tl.where(near < PADDING, 0.0, _scaled(near, LOW, HIGH, OFFSET, SCALE))
                found += tl.where(near < PADDING, 0.0, 1.0)
        scaled = tl.where(found > 0, total / tl.maximum(found, 1.0), scaled)
    tl.store(target + place, scaled, place < count)


@triton.jit(do_not_specialize=["height", "width", "tall", "wide", "count"])
def _finish(
    image: tl.tensor,
    output: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    tall: tl.int32,
    wide: tl.int32,
    count: tl.int32,
    target: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE: tl.constexpr,
    PADDING: tl.constexpr,
    NOISE: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    plane, y, x = place // width // height, place // width % height, place % width
    value = tl.load(image + place, place < count, 0.0)
    result = tl.load(output + ((plane * tall + y) * wide + x), place < count, 0.0)
    change = -result if NOISE else result - _scaled(value, LOW, HIGH, OFFSET, SCALE)
    kept = (value < PADDING) | (value < LOW) | (value > HIGH)
    tl.store(target + place, tl.where(kept, value, value + change * SCALE), place < count)


@triton.jit
def _scaled(
    x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr, OFFSET: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    return (tl.clamp(x, LOW, HIGH, propagate_nan=tl.PropagateNan.ALL) - OFFSET) * (1 / SCALE)
