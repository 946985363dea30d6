"""CTformer with gathers for fold and unfold, and its widest Performer worked out in low rank."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, is_plain
from toolkit.compiler.passes.layers import fill, linear
from toolkit.compiler.passes.quantization import constant
from toolkit.networks.ctformer import EPSILON, WIDTH, CTformer, Regroup
from toolkit.networks.loading.own import duplicate


def substitute(module: Any, call: Call) -> nn.Module | None:
    """A gather keeps each pixel's channels together, so the weights are put in that order."""
    if not is_plain(module, CTformer):
        return None
    network = duplicate(module)
    order = torch.arange(9 * WIDTH).reshape(WIDTH, 9).T.flatten()
    down, up = network.tokens_to_token, network.dconv1
    fill(down.attention2.norm1, *(p[order] for p in down.attention2.norm1.parameters()))
    for layer in (down.attention2.kqv, down.project):
        fill(layer, layer.weight[:, order], layer.bias)
    fill(up.project, up.project.weight[order], up.project.bias[order])
    up["attention2"] = _LowRank(up.attention2, order)
    for i, regroup in enumerate(module.regroups):
        network.regroups[i], network.spreads[i] = _Gather(regroup), _Scatter(regroup)
    result: nn.Module = network
    return result


def _sources(regroup: Regroup) -> Tensor:
    """For each new token, the old ones that it is made of."""
    out: Tensor = regroup(torch.arange(float(regroup.side**2)).reshape(1, -1, 1))[0].long()
    return out


class _Gather(nn.Module):
    index: Tensor

    def __init__(self, regroup: Regroup) -> None:
        super().__init__()
        self.register_buffer("index", _sources(regroup))

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.index_select(1, self.index.flatten())
        return rows.reshape(tokens.shape[0], len(self.index), -1)


class _Scatter(nn.Module):
    """Each token sums the pieces that fall on it, and as many zeros as it is short of the most."""

    index: Tensor

    def __init__(self, regroup: Regroup) -> None:
        super().__init__()
        targets = _sources(regroup).flatten()
        self.pieces = len(targets)
        own = targets.argsort().split(targets.bincount(minlength=regroup.side**2).tolist())
        self.register_buffer("index", nn.utils.rnn.pad_sequence([*own], False, self.pieces))

    def forward(self, tokens: Tensor) -> Tensor:
        pieces = F.pad(tokens.reshape(tokens.shape[0], self.pieces, -1), [0, 0, 0, 1])
        out: Tensor = (
            pieces.index_select(1, self.index.flatten()).unflatten(1, self.index.shape).sum(1)
        )
        return out


class _LowRank(nn.Module):
    """A Performer far wider than its input: up to GELU, all it holds is linear in few numbers.

    Those are the normalised input and its average under attention. A length in the wide space is
    that under the triangular factor of the map into it. The output's channels come in `order`.
    """

    def __init__(self, source: Any, order: Tensor) -> None:
        super().__init__()
        self.norm, self.eps = source.norm1, source.norm2.eps
        wide: Any = duplicate(source).double()
        key, query, value = _with_bias(wide.kqv).chunk(3)
        self.directions = nn.ParameterList(constant((wide.w @ m).T.float()) for m in (key, query))
        self.lengths = nn.ParameterList(constant(_triangle(m).T.float()) for m in (key, query))
        # The features leave out their common factor.
        self.epsilon = EPSILON * len(wide.w)
        residual = torch.cat([value, wide.proj.weight @ value], 1)
        residual[:, WIDTH] += wide.proj.bias
        centred = residual - residual.mean(0)
        first, _, last = wide.mlp
        norm = wide.norm2
        self.spread = constant(_triangle(centred).T.float() / len(centred) ** 0.5)
        self.hidden = linear(first.weight * norm.weight @ centred, first(norm.bias))
        self.out, self.skip = (
            linear(last.weight[order], last.bias[order]),
            linear(residual[order], None),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(self.norm(x), [0, 1], value=1.0)
        key, query = (
            (x @ directions - _squares(x @ lengths) / 2).exp()
            for directions, lengths in zip(self.directions, self.lengths, strict=True)
        )
        sums = query @ (key.mT @ x)
        z = torch.cat([x, sums / (sums[..., -1:] + self.epsilon)], 2)
        hidden = self.hidden(z / (_squares(z @ self.spread) + self.eps).sqrt())
        out: Tensor = self.skip(z) + self.out(F.gelu(hidden))
        return out


def _with_bias(layer: nn.Linear) -> Tensor:
    return torch.cat([layer.weight, layer.bias[:, None]], 1)


def _triangle(matrix: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.qr(matrix, "r").R
    return factor


def _squares(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True)
