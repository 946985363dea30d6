"""WaveletDFDS-Net for one size."""

import copy

from torch import Tensor, nn

from toolkit.export.rewrites.collapse import Narrowing, Widening
from toolkit.export.rewrites.tables import Layout, as_index, gather, raster, table_of
from toolkit.export.rewrites.windows import WindowedBlock, WindowedBlocks
from toolkit.export.rewrites.winograd import WinogradConv
from toolkit.networks.swin import SwinBlock
from toolkit.networks.waveletdfds import WINDOW, ResidualBlock, Stage, WaveletDFDSNet
from toolkit.spec import GROUPS

SWIN_REWRITES = ("folded norms", "window order")


def rewrite(
    network: WaveletDFDSNet, shape: tuple[int, int, int], *, for_cpu: bool
) -> tuple[nn.Module, tuple[str, ...]]:
    """Return a module for inputs of this (N, H, W), and the names of the rewrites in it."""
    step = network.multiple // WINDOW
    bands = (shape[0], shape[1] // step, shape[2] // step)
    applied = SWIN_REWRITES if any(isinstance(m, SwinBlock) for m in network.modules()) else ()
    if for_cpu:
        return _OnTables(network, bands), (
            *applied,
            "collapsed ends",
            "Winograd convolutions",
            GROUPS,
        )
    network = copy.deepcopy(network)
    for stage in network.stages:
        assert isinstance(stage, Stage)
        if stage.swins:
            stage.swins = nn.Sequential(WindowedBlocks(stage.swins, bands))
    return network, applied


class _OnTables(nn.Module):
    """The whole network, with every feature map a table."""

    index: Tensor

    def __init__(self, network: WaveletDFDSNet, bands: tuple[int, int, int]) -> None:
        super().__init__()
        self.dwt, self.idwt = network.dwt, network.idwt
        self.head = WinogradConv(network.head, [raster(bands)])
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
        self.fuse = Narrowing(stage.fuse, tail, ends) if tail else WinogradConv(stage.fuse, ends)

    def forward(self, source: Tensor, bands: Tensor) -> Tensor:
        ends = []
        for stream, extra in ((self.convs, [bands]), (self.swins, [])):
            rows = None
            for block in stream:
                rows = block(source if rows is None else table_of(rows), *extra)
            ends += [] if rows is None else [rows]
        out: Tensor = self.fuse(table_of(*ends))
        return out


class _Residual(nn.Module):
    def __init__(self, block: ResidualBlock, source: Layout, head: nn.Conv2d | None) -> None:
        super().__init__()
        self.conv1 = (
            Widening(head, block.conv1, raster(source.shape))
            if head
            else WinogradConv(block.conv1, [source], relu=True)
        )
        self.conv2 = WinogradConv(block.conv2, [self.conv1.layout], skip=source)

    def forward(self, table: Tensor, bands: Tensor) -> Tensor:
        rows = self.conv1(bands if isinstance(self.conv1, Widening) else table)
        out: Tensor = self.conv2(table_of(rows), table)
        return out
