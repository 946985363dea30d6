"""The Swin Transformer block (Liu et al., ICCV 2021), on channels-last feature maps."""

import torch
from torch import Tensor, nn

# Swin's own value: far enough for softmax, and finite in fp16.
MASKED = -100.0


def partition(x: Tensor, window: int) -> Tensor:
    """Cut (N, H, W, C) into (N * windows, window², C), row by row."""
    n, h, w, c = x.shape
    x = x.reshape(n, h // window, window, w // window, window, c)
    return x.transpose(2, 3).reshape(-1, window * window, c)


def merge(windows: Tensor, window: int, h: int, w: int) -> Tensor:
    """Undo `partition`."""
    c = windows.shape[-1]
    x = windows.reshape(-1, h // window, w // window, window, window, c)
    return x.transpose(2, 3).reshape(-1, h, w, c)


def shift_mask(h: int, w: int, window: int, shift: int, device: torch.device) -> Tensor:
    """Return (windows, window², window²), which parts the tokens that rolling brought together."""
    wrapped_rows = (torch.arange(h, device=device) >= h - shift).float()
    wrapped_columns = (torch.arange(w, device=device) >= w - shift).float()
    region = 2 * wrapped_rows[:, None] + wrapped_columns[None, :]
    region = partition(region[None, :, :, None], window)
    return (region != region.transpose(1, 2)).float() * MASKED


class WindowAttention(nn.Module):
    """Multi-head self-attention inside each window, with a learned relative position bias."""

    position_index: Tensor

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.position_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.position_table, std=0.02)
        token = torch.arange(window * window)
        place = token // window * (2 * window - 1) + token % window
        index = place[:, None] - place[None, :] + 2 * window * (window - 1)
        self.register_buffer("position_index", index, persistent=False)

    def position_bias(self) -> Tensor:
        """Return (heads, window², window²)."""
        return self.position_table[self.position_index].permute(2, 0, 1)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        _, tokens, width = x.shape
        qkv = self.qkv(x).reshape(-1, tokens, 3, self.heads, width // self.heads)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        scores = (q * self.scale) @ k.transpose(-2, -1) + self.position_bias()
        if mask is not None:
            mask = mask.to(scores.dtype)
            scores = scores.reshape(-1, mask.shape[0], self.heads, tokens, tokens) + mask[:, None]
            scores = scores.reshape(-1, self.heads, tokens, tokens)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).reshape(-1, tokens, width)
        out: Tensor = self.proj(mixed)
        return out


class SwinBlock(nn.Module):
    """Pre-norm window attention and MLP on (N, H, W, C); H and W are multiples of the window."""

    def __init__(
        self, width: int, heads: int, window: int, shift: int, hidden: int | None = None
    ) -> None:
        super().__init__()
        self.window = window
        self.shift = shift
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window)
        self.norm2 = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, hidden or 4 * width)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden or 4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        _, h, w, _ = x.shape
        y, mask = self.norm1(x), None
        if self.shift:
            y = y.roll((-self.shift, -self.shift), (1, 2))
            mask = shift_mask(h, w, self.window, self.shift, x.device)
        y = merge(self.attn(partition(y, self.window), mask), self.window, h, w)
        if self.shift:
            y = y.roll((self.shift, self.shift), (1, 2))
        x = x + y
        out: Tensor = x + self.fc2(self.act(self.fc1(self.norm2(x))))
        return out
