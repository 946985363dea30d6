"""The rewrites that depend on the size or the device, for any network after substitution."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.compiler.passes import attention
from toolkit.compiler.passes.analysis import Call, dataflow, record_shapes, trial_input
from toolkit.compiler.passes.cpu import chains
from toolkit.compiler.passes.cpu.indices import padding_of, pads_evenly
from toolkit.compiler.passes.cpu.packed import Packed, block_of
from toolkit.compiler.passes.cpu.pixel_rows import gather, map_groups
from toolkit.compiler.passes.quantization import arithmetic_of, install, layers_of
from toolkit.compiler.passes.substitution import dran, qae, swin
from toolkit.compiler.passes.windows import WindowedBlocks
from toolkit.errors import ToolkitWarning, first_line
from toolkit.networks import NETWORKS
from toolkit.networks.contract import Contract
from toolkit.networks.ctformer import CTformer
from toolkit.networks.loading.own import duplicate
from toolkit.networks.swin import SwinBlock
from toolkit.spec import GROUPS, Shape
from toolkit.validation.limits import limits

# Tables can take four times the memory of the plain graph.
MOST_TABLE_PIXELS = 2**20
# Of the fp32 tolerance, on a small image. A large one has rarer errors, and a runtime its own.
ROUNDING_SHARE = 0.25


def rewrite(
    model: Contract,
    shape: Shape | None,
    *,
    for_cpu: bool,
    for_gpu: bool,
    eager: bool,
    fused: Collection[str],
) -> tuple[nn.Module, list[str]]:
    """Use up the network of `model`, for an input of `shape` or any. Name the rewrites.

    The parts in `fused` are left as they are, for their kernels.
    """
    network, applied = model.network, []
    for path, module in list(network.named_modules()):
        if isinstance(module, dran.Mixed) and model.spec.batch is not None:
            module.one_by_one = True
            applied.append("kernels mixed for each image")
        merges = for_gpu and not fused
        if isinstance(module, qae.Three) and merges and (one := module.merged()) is not module:
            network.set_submodule(path, one)
            applied.append("merged quadratic convolutions")
    applied += _order_windows(network, shape, fused, for_cpu=for_cpu)
    if shape is not None and for_cpu:
        if type(network) is CTformer:
            network.denoise_tiles = _tile_by_tile(network.denoise_tiles)  # type: ignore[method-assign,assignment]
            applied.append(GROUPS)
        # In PyTorch, the gathers cost more than Winograd's form saves.
        elif not eager and (chained := _chained(model, shape)) is not None:
            network = chained
            applied += ["Winograd convolutions", GROUPS]
        applied += _pack_last_layers(network)
    return network, sorted(dict.fromkeys(applied), key=GROUPS.__eq__)


def _order_windows(
    network: nn.Module, shape: Shape | None, fused: Collection[str], *, for_cpu: bool
) -> list[str]:
    blocks = {
        path: module
        for path, module in network.named_modules()
        if isinstance(module, swin.ForeignBlock) and f"{path}.block" not in fused
    }
    calls = record_shapes(network, shape) if blocks and shape else {}
    applied = []
    for path, foreign in blocks.items():
        block = foreign.block
        assert isinstance(block, SwinBlock)
        maps = {foreign.map_of(*call.args, **call.kwargs) for call in calls.get(path, ())}
        if len(maps) == 1 and (fixed := maps.pop()) is not None:
            foreign.block = WindowedBlocks([block], fixed, for_cpu=for_cpu)
            applied += ["window order", GROUPS] if for_cpu else ["window order"]
        else:
            block.add_module("attn", attention.Attention(block.attn, shares_masks=True))
    return applied


def _tile_by_tile(denoise: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def run(tiles: Tensor) -> Tensor:
        table = tiles.flatten(1)

        def one(number: Tensor) -> Tensor:
            return denoise(gather(table, number).reshape(1, *tiles.shape[1:])).flatten(1)

        return map_groups(one, torch.arange(len(tiles))[:, None]).reshape(tiles.shape)

    return run


def _pack_last_layers(network: nn.Module) -> list[str]:
    narrow = [
        layer
        for layer in layers_of(network).values()
        if isinstance(layer, nn.Conv2d) and block_of(layer) > 1 and pads_evenly(layer)
    ]
    for layer in narrow:
        install(layer, Packed(layer, arithmetic_of(layer), padding_of(layer)))
    return ["packed last layer"] if narrow else []


def _chained(model: Contract, shape: Shape) -> nn.Module | None:
    """With the largest tile whose rounding is well within the tolerance of fp32."""
    if shape[0] * shape[2] * shape[3] > MOST_TABLE_PIXELS:
        return None
    for tile in (4, 2):
        try:
            network, taken = _on_tables(model.network, shape, tile)
            if not taken or (image := trial_input(model)) is None:
                return None
            call = Call((image,), {})
            small, _ = _on_tables(model.network, tuple(image.shape), tile, taken)
            rounding = (call.on(small) - call.on(model.network)).abs().max() * model.scale
        except Exception as error:  # Code that tracing has misread may raise anything.
            if model.spec.network in NETWORKS or isinstance(error, MemoryError):
                raise
            warnings.warn(
                f"The convolutions of {model.spec.network} stay in their slower, ordinary form, "
                f"since rewriting them failed with {type(error).__name__}: {first_line(error)}.",
                ToolkitWarning,
                stacklevel=2,
            )
            return None
        if rounding <= ROUNDING_SHARE * limits(model.spec).max:
            return network
    return None


def _on_tables(
    network: nn.Module,
    shape: tuple[int, ...],
    tile: int,
    anyway: dict[str, list[str]] | None = None,
) -> tuple[nn.Module, dict[str, list[str]]]:
    """Rewrite the outermost parts that can be traced, in a copy. Name what each took, by path."""
    calls, taken = record_shapes(network, shape), {}

    def visit(module: nn.Module, path: str) -> nn.Module:
        if sum(isinstance(part, nn.Conv2d) for part in module.modules()) < 2:
            return module
        own: list[Call] = calls.get(path, [])
        graph: Any = dataflow(module, own[0]) if len(own) == 1 else None
        if graph is None:
            for name, child in module.named_children():
                module.add_module(name, visit(child, f"{path}.{name}".lstrip(".")))
        elif names := chains.on_tables(
            graph,
            own[0].args[0].shape,
            tile,
            anyway=None if anyway is None else anyway.get(path, ()),
        ):
            taken[path] = names
            module.tables = graph
            module.forward = graph.forward
        return module

    return visit(duplicate(network), ""), taken
