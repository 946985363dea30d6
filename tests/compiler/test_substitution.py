"""Each exact form against what it replaces, and lookalikes that must be left alone."""

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytorch_wavelets import DWTForward, DWTInverse
from torch import nn

from foreign_models import ChannelNorm, TimmSwin, stirred
from toolkit.compiler.passes import folding
from toolkit.compiler.passes.substitution import multihead, substituted, wavelets
from toolkit.networks.contract import Contract, describe

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)
MODES = ["zero", "symmetric", "reflect", "periodic", "periodization"]
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(scope="module")
def no_grad():
    with torch.no_grad():
        yield


def swaps_of(network):
    """Also check the result at another size and batch, and that the original is unchanged."""
    network = stirred(network)
    x = torch.rand(2, 1, 24, 40)
    expected = network(x)
    spec = describe(network, "x", range=(0, 400), normalize=(0, 400))
    result, names = substituted(Contract(network, spec).eval())
    torch.testing.assert_close(result(x), expected, atol=2e-5, rtol=1e-4)
    assert torch.equal(network(x), expected)
    return result, " and ".join(names)


def between(*layers, width=4):
    return nn.Sequential(nn.Conv2d(1, width, 1), *layers, nn.Conv2d(width, 1, 1))


@pytest.mark.parametrize("mode", MODES)
@QUICK
@given(
    wave=st.sampled_from(["haar", "db2", "db4", "bior2.2", "coif2"]),
    levels=st.integers(1, 3),
    size=st.tuples(st.integers(5, 40), st.integers(5, 40)),
)
def test_wavelets_equal_their_library(mode, wave, levels, size):
    x = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    forward, inverse = DWTForward(levels, wave, mode), DWTInverse(wave, mode)
    try:
        low, highs = forward(x)
    except RuntimeError:  # It cannot reflect more than the image.
        assume(False)
    close = {"atol": 1e-5, "rtol": 1e-5}
    torch.testing.assert_close(wavelets.Analysis(forward)(x), (low, highs), **close)
    for bands in (
        ((low, highs), (low, [None] * levels)) if min(low.shape[2:]) > 6 else ((low, highs),)
    ):
        torch.testing.assert_close(wavelets.Synthesis(inverse)(bands), inverse(bands), **close)


def test_db2_symmetric_at_an_odd_size_equals_pywavelets():
    x = torch.randn(1, 1, 33, 35, generator=torch.Generator().manual_seed(0))
    low, (high,) = wavelets.Analysis(DWTForward(1, "db2", "symmetric"))(x)
    expected, details = pywt.dwt2(x.numpy(), "db2", "symmetric")
    np.testing.assert_allclose(low, expected, atol=1e-5)
    np.testing.assert_allclose(high, np.stack(details, 2), atol=1e-5)


def test_each_axis_keeps_its_own_wavelet():
    a, b = pywt.Wavelet("db2"), pywt.Wavelet("db3")
    forward = DWTForward(1, (a.dec_lo, a.dec_hi, b.dec_lo, b.dec_hi))
    inverse = DWTInverse((a.rec_lo, a.rec_hi, b.rec_lo, b.rec_hi))
    bands = forward(x := torch.rand(1, 2, 20, 30))
    torch.testing.assert_close(wavelets.Analysis(forward)(x), bands)
    torch.testing.assert_close(wavelets.Synthesis(inverse)(bands), inverse(bands))


PAIR = st.tuples(st.integers(1, 3), st.integers(1, 3))


@QUICK
@given(kernel=PAIR, dilation=PAIR, padding=PAIR, stride=PAIR, batched=st.booleans())
def test_fold_and_unfold_equal_pytorchs(kernel, dilation, padding, stride, batched):
    x = torch.arange(2 * 3 * 11 * 14.0).reshape(2, 3, 11, 14)[slice(None) if batched else 0]
    options = kernel, dilation, (padding[0] - 1, padding[1] - 1), stride
    patches = F.unfold(x, *options)
    assert torch.equal(folding.unfold(x, *options), patches)
    assert torch.equal(
        folding.fold(patches, (11, 14), *options), F.fold(patches, (11, 14), *options)
    )


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"kdim": 6, "vdim": 6, "bias": False}]
)
def test_multihead_attention_equals_pytorchs_with_each_kind_of_mask(options):
    original = stirred(nn.MultiheadAttention(8, 2, **options))
    query, key = torch.randn(5, 3, 8), torch.randn(7, 3, original.kdim)
    if original.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    hidden = torch.arange(7) > 4
    for extra in (
        {},
        {"need_weights": False, "attn_mask": torch.randn(5, 7)},
        {"attn_mask": hidden.expand(6, 5, 7), "average_attn_weights": False},
        {"key_padding_mask": hidden.expand(3, 7)},
    ):
        found = multihead.Multihead(original)(query, key, key, **extra)
        torch.testing.assert_close(found, original(query, key, key, **extra))


def test_a_hand_written_layer_norm_is_swapped_and_a_lookalike_is_not():
    assert "LayerNorm" in swaps_of(between(ChannelNorm(4)))[1]
    assert swaps_of(between(ChannelNorm(4, outside=True)))[1] == ""


@pytest.mark.parametrize(
    "norm", [nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.GroupNorm(1, 4)], ids=str
)
def test_whole_image_norms_are_summed_by_rows(norm):
    assert "by rows" in swaps_of(between(norm))[1]


def test_batch_norm_folds_into_plain_grouped_and_transposed_convolutions():
    result, names = swaps_of(
        between(
            *(nn.BatchNorm2d(4, affine=False), nn.Conv2d(4, 4, 3, 2, 1, groups=2, bias=False)),
            *(nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6)),
            nn.ConvTranspose2d(6, 4, (3, 5), padding=(2, 2), dilation=(2, 1), groups=2),
        )
    )
    assert names == "transposed convolutions as plain ones and folded BatchNorm"
    kinds = [type(layer) for layer in result]
    assert nn.BatchNorm2d not in kinds and kinds.count(nn.ConvTranspose2d) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.norm(y := self.conv(x)) + 1e-6 * y,
        lambda self, x: self.norm(self.conv(x)) + 1e-6 * self.conv(x * x),
        lambda self, x: self.norm(self.conv(x)) + 1e-6 * self.conv.weight.sum(),
        lambda self, x: self.norm(self.conv(x).relu()),
    ],
)
def test_batch_norm_stays_where_the_convolution_has_another_use(forward):
    network = type("Net", (nn.Module,), {"forward": forward})()
    network.conv, network.norm = nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1)
    assert swaps_of(network)[1] == ""


def test_a_part_stays_if_its_parent_reaches_into_it():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose2d(1, 1, 3, padding=1)

        def forward(self, x):
            return self.up(x) + F.conv2d(x, self.up.weight, padding=1)

    assert swaps_of(Net())[1] == ""


def test_timms_swin_block_is_swapped_unless_it_computes_something_else():
    assert "Swin" in swaps_of(TimmSwin(qkv_bias=False))[1]
    assert swaps_of(TimmSwin(act_layer=nn.ReLU))[1] == ""
    network = TimmSwin()
    network.blocks[1].attn.relative_position_index.copy_(
        network.blocks[1].attn.relative_position_index.T.clone()
    )
    result, _ = swaps_of(network)
    assert [type(block).__name__ for block in result.blocks] == [
        "ForeignBlock",
        "SwinTransformerBlock",
    ]
