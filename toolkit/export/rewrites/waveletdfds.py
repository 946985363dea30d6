"""WaveletDFDS-Net for one size."""

import copy

from torch import Tensor, nn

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
        return _OnTables(network, bands), (*applied, "Winograd convolutions", GROUPS)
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
        self.stages = nn.Sequential()
        layout = self.head.layout
        for stage in network.stages:
            assert isinstance(stage, Stage)
            self.stages.append(rewritten := _Stage(stage, layout))
            layout = rewritten.fuse.layout
        self.tail = WinogradConv(network.tail, [layout])
        self.register_buffer("index", as_index(self.tail.layout))

    def forward(self, x: Tensor) -> Tensor:
        bands = table_of(self.dwt(x).permute(0, 2, 3, 1).flatten(0, 2))
        bands = table_of(self.tail(table_of(self.stages(self.head(bands)))))
        out: Tensor = x + self.idwt(gather(bands, self.index).permute(0, 3, 1, 2))
        return out


class _Stage(nn.Module):
    """From rows to rows. Both streams end in one table, which the fusion reads twice."""

    def __init__(self, stage: Stage, source: Layout) -> None:
        super().__init__()
        self.convs, self.swins = nn.ModuleList(), nn.ModuleList()
        ends = []
        layout, conv_rows = source, 0
        for block in stage.convs:
            assert isinstance(block, ResidualBlock)
            self.convs.append(residual := _Residual(block, layout))
            layout, conv_rows = residual.conv2.layout, residual.conv2.rows
        if self.convs:
            ends.append(layout)
        layout = source
        for block in stage.swins:
            assert isinstance(block, SwinBlock)
            self.swins.append(windowed := WindowedBlock(block, layout, for_cpu=True))
            layout = windowed.layout
        if self.swins:
            ends.append(layout + conv_rows)
        self.fuse = WinogradConv(stage.fuse, ends)

    def forward(self, rows: Tensor) -> Tensor:
        source, ends = table_of(rows), []
        for stream in filter(None, (self.convs, self.swins)):
            rows = stream[0](source)
            for block in list(stream)[1:]:
                rows = block(table_of(rows))
            ends.append(rows)
        out: Tensor = self.fuse(table_of(*ends))
        return out


class _Residual(nn.Module):
    def __init__(self, block: ResidualBlock, source: Layout) -> None:
        super().__init__()
        self.conv1 = WinogradConv(block.conv1, [source], relu=True)
        self.conv2 = WinogradConv(block.conv2, [self.conv1.layout], skip=source)

    def forward(self, table: Tensor) -> Tensor:
        out: Tensor = self.conv2(table_of(self.conv1(table)), table)
        return out
