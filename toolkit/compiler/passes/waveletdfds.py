"""The rewrites of WaveletDFDS-Net."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.compiler.passes import attention
from toolkit.compiler.passes.cpu.collapse import Narrowing, Widening
from toolkit.compiler.passes.cpu.direct import TiledConv
from toolkit.compiler.passes.cpu.indices import Finish
from toolkit.compiler.passes.cpu.pixel_rows import Layout, Store, as_index, gather, raster, table_of
from toolkit.compiler.passes.cpu.winograd import WinogradConv
from toolkit.compiler.passes.quantization import arithmetic_of, quantized_of
from toolkit.compiler.passes.windows import WindowedBlock, WindowedBlocks
from toolkit.networks.swin import SwinBlock
from toolkit.networks.waveletdfds import STAGES, WINDOW, ResidualBlock, Stage, WaveletDFDSNet
from toolkit.spec import GROUPS, HALVES

# On a CPU the ends are merged into their neighbours.
WORK_LEFT = {"head": 0, "stages.0.convs.0.conv1": 0, "tail": 0, f"stages.{STAGES - 1}.fuse": 0.25}
FORMS = {Narrowing: "collapsed ends", WinogradConv: "Winograd convolutions"}


def fold(network: nn.Module) -> None:
    for block in _swin_blocks(network):
        attention.fold(block)


def rewrite(
    network: WaveletDFDSNet,
    shape: tuple[int, int, int] | None,
    *,
    for_cpu: bool,
    fused: Collection[str] = (),
) -> tuple[nn.Module, tuple[str, ...]]:
    """Use up a folded `network`. Return a module for this (N, H, W), or any, and its rewrites.

    The Swin blocks in `fused` are left as they are, for their kernel.
    """
    applied = ["folded norms"] if _swin_blocks(network) else []
    stages = [
        stage
        for name, stage in network.stages.named_children()
        if isinstance(stage, Stage)
        and stage.swins
        and not any(part.startswith(f"stages.{name}.swins.") for part in fused)
    ]
    blocks = [block for stage in stages for block in _swin_blocks(stage)]
    if any(arithmetic_of(block.attn.qkv).attention in HALVES for block in blocks):
        applied.append("fusable attention")
    if shape is None:
        for block in blocks:
            block.add_module("attn", attention.Attention(block.attn, shares_masks=True))
        return network, tuple(applied)
    applied += ["window order"] if blocks else []
    step = network.multiple // WINDOW
    bands = (shape[0], shape[1] // step, shape[2] // step)
    if for_cpu:
        tables = _OnTables(network, bands)
        applied += [
            name
            for form, name in FORMS.items()
            if any(isinstance(m, form) for m in tables.modules())
        ]
        return tables, (*applied, GROUPS)
    for stage in stages:
        stage.swins = nn.Sequential(WindowedBlocks(stage.swins, bands))
    return network, tuple(applied)


def _swin_blocks(network: nn.Module) -> list[SwinBlock]:
    return [module for module in network.modules() if isinstance(module, SwinBlock)]


class _OnTables(nn.Module):
    """The whole network, with every feature map a table."""

    index: Tensor

    def __init__(self, network: WaveletDFDSNet, bands: tuple[int, int, int]) -> None:
        super().__init__()
        self.dwt, self.idwt = network.dwt, network.idwt
        self.head = TiledConv(network.head, [raster(bands)])
        self.stages = nn.ModuleList()
        layout = self.head.layout
        for stage in network.stages:
            assert isinstance(stage, Stage)
            head = network.head if stage is network.stages[0] else None
            tail = network.tail if stage is network.stages[-1] else None
            self.stages.append(rewritten := _Stage(stage, layout, head, tail))
            layout = rewritten.fuse.layout
        self.register_buffer("index", as_index(layout))

    def forward(self, x: Tensor) -> Tensor:
        bands = table_of(self.dwt(x).permute(0, 2, 3, 1).flatten(0, 2))
        table = table_of(self.head(bands))
        for stage in self.stages:
            table = table_of(stage(table, bands))
        out: Tensor = x + self.idwt(gather(table, self.index).permute(0, 3, 1, 2))
        return out


class _Stage(nn.Module):
    """From a table to rows. Both streams end in one table, which the fusion reads twice.

    The first stage folds the `head` into its first convolution, and the last one the `tail` into
    its fusion.
    """

    def __init__(
        self, stage: Stage, source: Layout, head: nn.Conv2d | None, tail: nn.Conv2d | None
    ) -> None:
        super().__init__()
        self.convs, self.swins = nn.ModuleList(), nn.ModuleList()
        ends = []
        layout, conv_rows = source, 0
        for block in stage.convs:
            assert isinstance(block, ResidualBlock)
            self.convs.append(residual := _Residual(block, layout, head))
            layout, conv_rows, head = residual.conv2.layout, residual.conv2.rows, None
        if self.convs:
            ends.append(layout)
        layout = source
        for block in stage.swins:
            assert isinstance(block, SwinBlock)
            self.swins.append(windowed := WindowedBlock(block, layout, for_cpu=True))
            layout = windowed.layout
        if self.swins:
            ends.append(layout + conv_rows)
        self.fuse = Narrowing(stage.fuse, tail, ends) if tail else _conv(stage.fuse, ends)
        self.reader = quantized_of(stage.fuse)

    def forward(self, source: Tensor, bands: Tensor) -> Tensor:
        ends: list[Tensor] = []
        for stream, extra in ((self.convs, [bands]), (self.swins, [])):
            table = source
            for block in list(stream)[:-1]:
                table = table_of(block(table, *extra))
            if stream:
                store = self.reader and partial(
                    self.reader.encode, start=len(ends) * source.shape[1]
                )
                ends.append(stream[-1](table, *extra, store=store))
        out: Tensor = self.fuse(table_of(*ends))
        return out


class _Residual(nn.Module):
    def __init__(self, block: ResidualBlock, source: Layout, head: nn.Conv2d | None) -> None:
        super().__init__()
        self.conv1 = (
            Widening(head, block.conv1, raster(source.shape))
            if head
            else _conv(block.conv1, [source], Finish(before=[torch.relu]))
        )
        self.conv2 = _conv(block.conv2, [self.conv1.layout], Finish(skip=source))
        self.reader = quantized_of(block.conv2)

    def forward(self, table: Tensor, bands: Tensor, store: Store = None) -> Tensor:
        rows = self.conv1(
            bands if isinstance(self.conv1, Widening) else table,
            store=self.reader and self.reader.encode,
        )
        out: Tensor = self.conv2(table_of(rows), table, store)
        return out


def _conv(
    conv: nn.Conv2d, sources: list[Layout], finish: Finish | None = None
) -> WinogradConv | TiledConv:
    form = WinogradConv if arithmetic_of(conv).precision == "fp32" else TiledConv
    return form(conv, sources, finish)
