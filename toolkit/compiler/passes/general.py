"""The rewrites that depend on the size or the device, for any network after substitution."""

from collections.abc import Collection
from functools import partial

from torch import nn

from toolkit.compiler.passes import attention
from toolkit.compiler.passes.analysis import record_shapes
from toolkit.compiler.passes.markers import MarkedSwin, one_by_one
from toolkit.compiler.passes.substitution import dran, qae, swin
from toolkit.compiler.passes.windows import WindowedBlocks
from toolkit.networks.contract import Contract
from toolkit.networks.ctformer import CTformer
from toolkit.networks.swin import SwinBlock
from toolkit.spec import GROUPS, Shape


def rewrite(
    model: Contract,
    shape: Shape | None,
    *,
    for_cpu: bool,
    for_gpu: bool,
    marked: bool,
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
    applied += _order_windows(network, shape, fused, marked=marked)
    if shape is not None and for_cpu and type(network) is CTformer:
        network.denoise_tiles = partial(one_by_one, network.denoise_tiles)  # type: ignore[method-assign]
        applied.append(GROUPS)
    return network, list(dict.fromkeys(applied))


def _order_windows(
    network: nn.Module, shape: Shape | None, fused: Collection[str], *, marked: bool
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
            foreign.block = WindowedBlocks([block], fixed)
            applied.append("window order")
        else:
            foreign.block = attention.at_any_size(block)
        if marked:
            foreign.block = MarkedSwin(foreign.block, [block])
    return applied
