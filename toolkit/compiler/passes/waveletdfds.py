"""The rewrites of WaveletDFDS-Net."""

from collections.abc import Collection

from torch import nn

from toolkit.compiler.passes import attention
from toolkit.compiler.passes.markers import MarkedSwin
from toolkit.compiler.passes.quantization import arithmetic_of
from toolkit.compiler.passes.windows import WindowedBlocks
from toolkit.networks.swin import SwinBlock
from toolkit.networks.waveletdfds import WINDOW, Stage, WaveletDFDSNet
from toolkit.spec import HALVES


def fold(network: nn.Module) -> None:
    for block in _swin_blocks(network):
        attention.fold(block)


def rewrite(
    network: WaveletDFDSNet,
    shape: tuple[int, int, int] | None,
    *,
    marked: bool,
    fused: Collection[str] = (),
) -> tuple[str, ...]:
    """Change a folded `network` in place, for this (N, H, W) or any, and name the rewrites.

    The Swin blocks in `fused` are left as they are, for their kernel.
    """
    applied = ["folded norms"] if _swin_blocks(network) else []
    for name, stage in network.stages.named_children():
        assert isinstance(stage, Stage)
        blocks = _swin_blocks(stage)
        if not blocks or any(part.startswith(f"stages.{name}.swins.") for part in fused):
            continue
        if any(arithmetic_of(block.attn.qkv).attention in HALVES for block in blocks):
            applied.append("fusable attention")
        if shape is None:
            stage.swins = nn.Sequential(*map(attention.at_any_size, blocks))
        else:
            step = network.multiple // WINDOW
            bands = (shape[0], shape[1] // step, shape[2] // step)
            stage.swins = nn.Sequential(WindowedBlocks(blocks, bands))
            applied.append("window order")
        if marked:
            stage.swins = nn.Sequential(MarkedSwin(stage.swins, blocks))
    return tuple(dict.fromkeys(applied))


def _swin_blocks(network: nn.Module) -> list[SwinBlock]:
    return [module for module in network.modules() if isinstance(module, SwinBlock)]
