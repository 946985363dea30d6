"""The networks against their papers and their authors' code, and those authors' checkpoints."""

import argparse

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import toolkit
from helpers import cli, max_error
from toolkit import ToolkitError, networks
from toolkit.bench.counting import count
from toolkit.models import resolve
from toolkit.networks.dwr import ChannelAttention
from toolkit.simulation.scenes import phantom

PARAMETERS = [
    ("redcnn", {}, 1_848_865),
    ("dugan", {}, 1_848_865),
    ("mapnn", {}, 62_016),
    ("qae", {}, 49_818),
    ("edcnn", {}, 81_249),
    ("transct", {}, 12_655_936),
    ("transct-ldct", {}, 79_347_520),
    ("ctformer", {}, 1_652_493),
    ("dran", {}, 969_664),
    ("dncnn", {}, 556_032),
    ("dncnn", {"norm": False, "bias": "all"}, 555_137),
    ("dncnn", {"bias": "first"}, 556_096),
    ("rescnn", {}, 556_032),
    ("mmd", {}, 667_008),
    ("cae", {}, 296_449),
    ("cae", {"width": 32}, 74_497),
    ("dae", {}, 196_291),
    ("cnn10", {}, 24_513),
    ("wganvgg", {}, 56_097),
    ("resnet", {}, 1_843_329),
]
# The pair's name, our network, its layout, and how the original's output follows from ours.
PAIRS = [
    ("dncnn_kair_sigma25", "dncnn", "kair", None),
    ("dncnn_bn_random", "dncnn", "saoyan", lambda net, x: x - net(x)),
    ("redcnn_random", "redcnn", "ssinyu", None),
    ("redcnn_ldctbench_random", "dugan", "ldct-benchmark", None),
    ("mapnn_random", "mapnn", "official", None),
    ("dran_random", "dran", "official", lambda net, x: x - (2 * net((x + 1) / 2) - 1)),
    ("edcnn_random", "edcnn", None, None),
    ("ctformer_random", "ctformer", "official", lambda net, x: net.denoise_tiles(x)),
    *(
        (f"{n}_ldctbench_random", n, "ldct-benchmark", None)
        for n in ("qae", "cnn10", "wganvgg", "resnet")
    ),
]
LDCT_MEAN, LDCT_STD = 481.45419786099086, 502.18507379395044


@pytest.fixture(scope="module")
def pairs(data):
    return data.parent / "reference"


def state(name, **arguments):
    torch.manual_seed(0)
    return networks.build(name, arguments).state_dict()


def saved(path, content):
    torch.save(content, path)
    return {"weights": path}


def from_hub(tensors, **settings):
    return {"args": argparse.Namespace(**settings), "iteration": 9, "model_state_dict": tensors}


@pytest.mark.parametrize(("name", "arguments", "expected"), PARAMETERS, ids=str)
def test_parameters_are_as_published(name, arguments, expected):
    with torch.device("meta"):
        assert sum(p.numel() for p in networks.build(name, arguments).parameters()) == expected


def test_the_dwr_network_has_the_papers_size_and_cost():
    network = networks.build("dwr", {"channels": 3})
    for side, gmacs in ((128, 16.22), (512, 259.59)):
        counts = count(network, (1, 3, side, side))
        assert counts.macs == pytest.approx(gmacs * 1e9, rel=0.03)
    assert counts.parameters == pytest.approx(12.54e6, rel=0.01)
    assert getattr(network, "tile_overlap", 0) is None


def test_fused_attention_is_counted():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert count(layer, (1, 10, 8)).macs == 10 * (4 * 8 * 8 + 2 * 10 * 8 + 2 * 8 * 16)


def test_each_ablation_of_the_dwr_network_is_smaller_and_runs():
    sizes = []
    for arguments in ({}, {"attention": False}, {"attention": False, "dwr": False}):
        network = networks.build("dwr", arguments)
        assert network(torch.rand(1, 1, 16, 32)).shape == (1, 1, 16, 32)
        sizes.append(sum(p.numel() for p in network.parameters()))
    assert sizes[0] > sizes[1] > sizes[2]


def test_whole_image_attention_survives_fp16_where_its_sums_would_overflow():
    torch.manual_seed(0)
    attention = ChannelAttention(4, 2).requires_grad_(False)
    attention.qkv.weight *= 30
    x = torch.randn(1, 4, 192, 192)
    seen = []
    attention.local.register_forward_hook(lambda *call: seen.append(call[2]))
    expected = attention(x)
    assert seen[0].square().sum((2, 3)).min() > torch.finfo(torch.float16).max
    assert (attention.half()(x.half()) - expected).abs().max() < 0.01 * expected.abs().max()


def test_every_reference_pair_is_listed(pairs):
    assert {path.stem for path in pairs.glob("*.npz")} == {pair[0] for pair in PAIRS}


@pytest.mark.parametrize(("pair", "name", "layout", "run"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_the_output_equals_that_of_the_original_code(pairs, pair, name, layout, run):
    weights = pairs / f"{pair.replace('redcnn_ldctbench', 'redcnn')}.safetensors"
    model = resolve(name, {"weights": weights, "range": (0, 1)})
    arrays, network = np.load(pairs / f"{pair}.npz"), model.module.network
    x = torch.tensor(arrays["input"])
    with torch.no_grad():
        assert max_error((run(network, x) if run else network(x)).numpy(), arrays["output"]) < 1e-4
    assert model.spec.layout == layout


def test_each_pass_of_mapnn_is_right_and_its_raw_data_file_loads(pairs, tmp_path):
    kernels = safetensors.torch.load_file(pairs / "mapnn_random.safetensors")
    raw = tmp_path / "MAP_NN.ckpt.data-00000-of-00001"
    raw.write_bytes(b"".join(kernels[name].numpy().tobytes() for name in sorted(kernels)))
    arrays = np.load(pairs / "mapnn_random.npz")
    for passes, stage in enumerate(arrays["stages"], 1):
        options = {"weights": raw, "range": (0, 1), "arguments": {"passes": passes}}
        denoise = toolkit.load("mapnn", runtime="torch", **options)
        assert max_error(denoise(arrays["input"]), stage) < 1e-4
    with pytest.raises(ToolkitError, match="Add --range"):
        resolve("mapnn", {"weights": raw})
    raw.write_bytes(raw.read_bytes() * 3)
    with pytest.raises(ToolkitError, match="kernels take 248,064"):
        resolve("mapnn", {"weights": raw})


def test_kairs_dncnn_exports_as_it_is_and_denoises(pairs, tmp_path):
    weights = pairs / "kair_dncnn_25.pth"
    done = cli("export", "dncnn", "--weights", weights, "--res", 64, cwd=tmp_path)
    assert "Layout: kair, which takes 0 to 1" in done.stdout, done.stderr
    arrays = np.load(pairs / "dncnn_kair_sigma25.npz")
    session = onnxruntime.InferenceSession(tmp_path / "dncnn.onnx")
    (output,) = session.run(None, {"image": arrays["input"]})
    psnr = [-10 * np.log10(np.mean((x - arrays["clean"]) ** 2)) for x in (arrays["input"], output)]
    assert np.round(psnr, 1) == pytest.approx([20.2, 33.2])
    assert max_error(output, arrays["output"]) < 1e-4
    with pytest.raises(ToolkitError, match="takes values from 0 to 1, but slice 0"):
        toolkit.load(tmp_path / "dncnn.onnx")(255 * arrays["clean"])


def test_ctformers_tiling_keeps_the_middle_of_each_tile():
    torch.manual_seed(0)
    network, image = networks.build("ctformer", {}).eval(), torch.rand(2, 1, 64, 96)
    padded = torch.nn.functional.pad(image, [16] * 4)
    with torch.no_grad():
        whole = network(image)
        for top, left in ((0, 0), (32, 64), (0, 32)):
            tile = network.denoise_tiles(padded[..., top : top + 64, left : left + 64])
            torch.testing.assert_close(
                whole[..., top : top + 32, left : left + 32], tile[..., 16:48, 16:48]
            )


def test_the_same_keys_get_the_scaling_and_last_layer_of_their_source(tmp_path):
    tensors, hu = state("redcnn", width=4), phantom((1, 1, 30, 40)).clip(-1024, 3071)
    hub = saved(tmp_path / "redcnn.pt", from_hub(tensors, data_norm="meanstd"))
    bare = saved(tmp_path / "REDCNN.ckpt", {f"module.{k}": t for k, t in tensors.items()})
    for options, offset, scale, last_relu in [
        (hub, LDCT_MEAN, LDCT_STD, False),
        (bare, 0, 4096, True),
        (bare | {"layout": "ldct-benchmark"}, LDCT_MEAN, LDCT_STD, False),
        (hub | {"range": (-624, -124)}, 400, 500, False),
    ]:
        network = networks.build("redcnn", {"width": 4, "last_relu": last_relu})
        network.load_state_dict(tensors)
        expected = network(torch.tensor((hu + 1024 - offset) / scale)).detach().numpy()
        denoise = toolkit.load("redcnn", runtime="torch", arguments={"width": 4}, **options)
        assert max_error(denoise(hu), expected * scale + offset - 1024) < 0.01


def test_a_hub_file_with_another_scaling_needs_its_range(tmp_path):
    options = saved(tmp_path / "w.pt", from_hub(state("cnn10"), data_norm="minmax"))
    with pytest.raises(ToolkitError, match="Add --range"):
        resolve("cnn10", options)


def test_the_hubs_transct_is_recognised_as_its_own_network(tmp_path):
    with torch.device("meta"):
        shapes = networks.build("transct-ldct", {}).state_dict()
    assert shapes["decoder.2.mha2.k_proj_weight"].shape == (1024, 256)
    assert "conv_encoder_lf.transformer_endoder.4.weight" in shapes
    zeros = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in shapes.items()}
    spec = resolve("transct", saved(tmp_path / "transct.pt", from_hub(zeros))).spec
    assert (spec.network, spec.size) == ("transct-ldct", (512, 512))
    with pytest.raises(ToolkitError, match="Use another network"):
        spec.check_size(256, 256, "it")


def test_the_variants_of_dncnn_are_told_from_their_keys(tmp_path):
    blind = {f"module.{k}": t for k, t in state("mmd").items() if "num_batches" not in k}
    spec = resolve("dncnn", saved(tmp_path / "net.pth", blind)).spec
    assert (spec.layout, spec.arguments["depth"], spec.unit) == ("saoyan", 20, None)
    colour = state("dncnn", bias="first", channels=3)
    spec = resolve("dncnn", saved(tmp_path / "model.pth", colour)).spec
    assert (spec.layout, spec.arguments["eps"], spec.channels) == ("cszn", 1e-4, 3)
    del colour["dncnn.3.running_var"]
    with pytest.raises(ToolkitError, match=r"missing: dncnn\.3\.running_var"):
        resolve("dncnn", saved(tmp_path / "model.pth", colour))
    with pytest.raises(ToolkitError, match="Choose from: kair, cszn, saoyan"):
        resolve("dncnn", {"weights": tmp_path / "model.pth", "layout": "mine"})


def test_drans_untrained_blocks_are_left_out(tmp_path):
    tensors = state("dran")
    unused = {k.replace("block1", "block2"): t + 1 for k, t in tensors.items() if "block1" in k}
    content = {"stateDictEG": tensors | unused, "psnr": np.float64(31.5), "optimizerEG": {}}
    model = resolve("dran", saved(tmp_path / "w.pth", content))
    torch.testing.assert_close(model.module.network.state_dict(), tensors)
