import numpy as np
import pytest
import pywt
import torch

from helpers import contract, max_error, reference, tiny_network
from toolkit import ToolkitError, networks
from toolkit.bench import catalogue
from toolkit.bench.counting import count
from toolkit.networks.swin import SwinBlock
from toolkit.networks.wavelet import DWT, IDWT
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom

WAVELETS = ["haar", "db2", "db3", "sym4", "bior2.2"]


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_dwt_equals_pywavelets_and_inverts(wavelet):
    x = torch.randn(2, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    bands = DWT(3, wavelet)(x)
    low, details = pywt.dwt2(x.numpy(), wavelet, mode="periodization")
    assert max_error(bands.numpy(), np.stack([low, *details], 2).reshape(2, 12, 8, 12)) < 1e-5
    assert max_error(IDWT(3, wavelet)(bands).numpy(), x.numpy()) < 1e-5


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_dwt_and_idwt_equal_pytorch_wavelets(wavelet):
    from pytorch_wavelets import DWTForward, DWTInverse

    x = torch.randn(2, 4, 16, 24, generator=torch.Generator().manual_seed(0))
    low, (details,) = DWTForward(1, wavelet, "periodization")(x)
    theirs = torch.cat([low[:, :, None], details], 2).flatten(1, 2)
    torch.testing.assert_close(DWT(4, wavelet)(x), theirs)
    theirs = DWTInverse(wavelet, "periodization")((x[:, :1], [x[:, None, 1:]]))
    torch.testing.assert_close(IDWT(1, wavelet)(x), theirs)


@pytest.mark.parametrize("shift", [0, 4])
def test_swin_block_equals_attention_over_each_window_cut_out_by_hand(shift):
    torch.manual_seed(0)
    block = SwinBlock(8, 2, 8, shift).requires_grad_(False)
    table = block.attn.position_table.normal_().view(15, 15, 2)
    x = torch.randn(1, 16, 24, 8)
    y, column = torch.meshgrid(torch.arange(16), torch.arange(24), indexing="ij")
    y, column = y.flatten(), column.flatten()
    window = (y + shift) // 8 * 100 + (column + shift) // 8
    offsets = [(a[:, None] - a[None, :]).clamp(-7, 7) + 7 for a in (y, column)]
    bias = table[offsets[0], offsets[1]].permute(2, 0, 1)
    bias = bias.masked_fill(window[:, None] != window[None, :], -torch.inf)
    q, k, v = block.attn.qkv(block.norm1(x)).view(-1, 3, 2, 4).permute(1, 2, 0, 3)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    expected = x + block.attn.proj(mixed.transpose(0, 1).reshape(x.shape))
    expected = expected + block.fc2(block.act(block.fc1(block.norm2(expected))))
    torch.testing.assert_close(block(x), expected)


TABLES = catalogue.choose([f"waveletdfds-{number}" for number in (1, 2, 3)])
ROWS = {str(row.arguments): row for suite in TABLES for row in suite.rows}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_counting_reproduces_the_papers_tables(row):
    counts = count(networks.build("waveletdfds", row.arguments), (1, 1, 512, 512))
    assert round(counts.paper_parameters / 1e6, 2) == row.published["parameters_m"]
    assert round(counts.paper_flops / 1e9, 2) == row.published["flops_g"]


def test_true_counts_include_linear_layers_and_attention():
    counts = count(networks.build("waveletdfds", {}), (1, 1, 512, 512))
    convolutions = 9 * 64 * (2 * 4 + 3 * (4 * 64 + 128))
    swin = 6 * (12 * 64 * 64 + 2 * 64 * 64)
    assert counts.macs == 256**2 * (convolutions + swin + 2 * 16)
    assert (counts.parameters, counts.paper_parameters) == (979_892, 969_092)


@pytest.mark.parametrize("arguments", [{}, {"nt": 3}, {"nt": 0, "nc": 4}, {"dwt": False}], ids=str)
def test_a_tile_with_the_stated_overlap_equals_the_whole_image(arguments):
    model = contract(tiny_network(**arguments))
    overlap, run = model.spec.tile_overlap, Eager(model).run
    image = phantom((1, 1, 32, 2 * overlap + 96))
    inner = np.s_[..., overlap:-overlap]
    assert max_error(run(image[..., 32:-32])[inner], run(image)[..., 32:-32][inner]) < 0.01


def test_pixels_outside_the_range_pass_through():
    run = Eager(contract(tiny_network())).run
    image = phantom((1, 1, 50, 70))
    outside = (image < -1024) | (image > 3071)
    assert (image < -1024).any() and (image > 3071).any()
    output = run(image)
    assert (output[outside] == image[outside]).all()
    assert (output[~outside] != image[~outside]).mean() > 0.99


@pytest.mark.parametrize("model", ["ct-dfds", "ct-fast"])
def test_a_ct_model_leaves_hard_edges_without_noise_alone(model):
    y, x = np.mgrid[-64:64, -64:64]
    levels = np.array([1300, 45, -100, -1000], np.float32)
    image = levels[np.digitize(np.hypot(y, 0.8 * x), [12, 36, 48])][None, None]
    assert np.sqrt(np.mean((reference(model, image) - image) ** 2)) < 2


@pytest.mark.parametrize("padding_hu", [-1500, -2000, -32768])
def test_padding_leaves_no_rim_on_tissue_at_the_edge_of_the_field(padding_hu):
    y, x = np.mgrid[-64:64, -64:64]
    radius = np.hypot(y, x)
    tissue = np.random.default_rng(0).normal(40, 20, radius.shape).astype(np.float32)
    image = np.where(radius < 56, tissue, np.float32(padding_hu))
    output = reference("ct-dfds", image[None, None])[0, 0]
    assert (output[radius >= 56] == padding_hu).all()
    for ring in range(50, 56):
        assert abs((output - image)[radius.astype(int) == ring].mean()) < 3


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("unet", {}, "Choose from: waveletdfds"),
        ("waveletdfds", {"nc": 0, "nt": 0}, "one must be above 0"),
        ("waveletdfds", {"width": 30}, "heads divide width"),
        ("waveletdfds", {"depth": 3}, "depth"),
        ("waveletdfds", {"wavelet": "nope"}, "nope"),
    ],
)
def test_a_wrong_network_or_option_is_named(name, arguments, message):
    with pytest.raises(ToolkitError, match=message):
        networks.build(name, arguments)
