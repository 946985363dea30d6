"""The Swin block of Swin Transformer, SwinIR and timm, as ours."""

from typing import Any

from torch import Tensor, nn

from toolkit.compiler.passes import attention
from toolkit.compiler.passes.analysis import Call
from toolkit.networks.swin import SwinBlock


def substitute(module: Any, call: Call) -> nn.Module | None:
    return ForeignBlock(module, _as_ours(module))


class ForeignBlock(nn.Module):
    """Takes a map as `original` does: (N, H, W, C), or (N, H * W, C) with or without its size."""

    def __init__(self, original: Any, block: nn.Module) -> None:
        super().__init__()
        self.original, self.block, self.window = original, block, _side(original.window_size)

    def map_of(self, x: Tensor, x_size: Any = None) -> tuple[int, int, int] | None:
        """(N, H, W), unless the map is not whole windows, which each library pads its own way."""
        h, w = x.shape[1:3] if x.ndim == 4 else x_size or self.original.input_resolution
        return None if h % self.window or w % self.window else (x.shape[0], h, w)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = self.map_of(x, *args, **kwargs)
        out: Tensor = (
            self.original(x, *args, **kwargs)
            if shape is None
            else self.block(x.reshape(*shape, x.shape[-1])).reshape(x.shape)
        )
        return out


def _as_ours(theirs: Any) -> SwinBlock:
    attn, mlp = theirs.attn, theirs.mlp
    table = attn.relative_position_bias_table
    sizes = _side(theirs.window_size), _side(theirs.shift_size), mlp.fc1.out_features
    block = SwinBlock(attn.proj.in_features, table.shape[1], *sizes)
    block.attn.scale = float(attn.scale)
    block.attn.position_table.copy_(table)
    block.norm1.eps, block.norm2.eps = theirs.norm1.eps, theirs.norm2.eps
    ours: Any = block.norm1, block.attn.qkv, block.attn.proj, block.norm2, block.fc1, block.fc2
    sources = theirs.norm1, attn.qkv, attn.proj, theirs.norm2, mlp.fc1, mlp.fc2
    for layer, source in zip(ours, sources, strict=True):
        layer.weight.copy_(source.weight)
        layer.bias.copy_(0 if source.bias is None else source.bias)
    # GELU's approximation is too close for a comparison of outputs to tell.
    if getattr(mlp.act, "approximate", None) != "none":
        raise ValueError("another activation")
    attention.fold(block)
    return block


def _side(size: Any) -> int:
    (side,) = {size} if isinstance(size, int) else set(size)
    return int(side)
