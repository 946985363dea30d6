"""A row in the table of networks enrols it here."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import toolkit
from foreign_models import stirred
from helpers import max_error
from toolkit import networks, runtimes
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.compiler.passes.manager import rewrite
from toolkit.compiler.tensorrt.engine import build_plan
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model, resolve
from toolkit.networks.contract import Contract, describe
from toolkit.runtimes import processor
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom

# Only to save time. A network that is not named runs as it is published.
SMALLER = {
    "waveletdfds": {"nc": 1, "width": 8, "heads": 2},
    "dwr": {"widths": (16, 48, 16)},
    "redcnn": {"width": 32},
    "dugan": {"width": 8},
    "mapnn": {"passes": 2},
    "dncnn": {"depth": 4},
    "rescnn": {"depth": 3, "width": 8, "channels": 3},
    "mmd": {"depth": 5, "width": 8},
    "resnet": {"blocks": 2},
}
NOT_NATIVE = ("dwr", "dran", "ctformer", "transct", "transct-ldct")
SCALING = {"range": (-1024, 3071), "normalize": (-1024, 3071)}


def small(name, **arguments):
    torch.manual_seed(0)
    spread = 0.001 if name.startswith(("transct", "ctformer")) else 0.01
    network = stirred(networks.build(name, SMALLER.get(name, {}) | arguments), spread)
    return Contract(network, describe(network, name, **SCALING)).eval()


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_it_exports_and_matches_at_a_size_and_batch_that_were_not_traced(name):
    model = small(name)
    graph, spec = export_graph(model, model.spec, for_cpu=False)
    image = phantom((1 if spec.size else 3, spec.channels, *(spec.size or (37, 70))), seed=5)
    expected = Eager(model).run(image)
    assert max_error(expected, image) > 1
    for runtime in ("onnxruntime", "openvino"):
        output = runtimes.backend(runtime).start(graph, spec, image.shape, "cpu").run(image)
        assert max_error(output, expected) < 0.05, runtime
    if processor.supported() and name not in NOT_NATIVE:
        exported = Model(name, "onnx", spec, None, graph)
        assert max_error(Denoiser(exported, "native")(image), expected) < 0.05
    if importlib.util.find_spec("tensorrt_rtx") is None:
        pytest.skip("TensorRT-RTX is not installed")
    assert build_plan(graph, replace(spec, batch=len(image), max_side=512))


@pytest.mark.parametrize("name", [name for name in networks.NETWORKS if name != "transct-ldct"])
def test_its_forms_for_one_size_and_device_are_exact(name):
    model = small(name)
    image = phantom((2, model.spec.channels, 35, 45), seed=5)
    expected = Eager(model).run(image)
    for device in ({"for_cpu": True}, {"for_cpu": False, "for_gpu": True}):
        assert max_error(Eager(rewrite(model, image.shape, **device)).run(image), expected) < 0.05


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [("qae", "merged quadratic convolutions"), ("dran", "kernels mixed for each image")],
)
def test_tensorrt_builds_the_forms_for_one_size(name, rewrite):
    pytest.importorskip("tensorrt_rtx")
    model = small(name)
    spec = replace(model.spec, size=(32, 48), batch=2)
    graph, spec = export_graph(model, spec, for_cpu=False, for_gpu=True)
    assert rewrite in spec.rewrites
    assert build_plan(graph, spec)


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_a_tile_with_the_stated_overlap_equals_the_whole_image(name):
    with torch.device("meta"):
        arguments = {"attention": False} if name == "dwr" else {}
        stated = getattr(networks.build(name, arguments), "tile_overlap", None)
    assert (stated is None) == (name in ("transct", "transct-ldct", "dran"))
    if stated is not None:
        model = small(name, **arguments)
        overlap, run = model.spec.tile_overlap, Eager(model).run
        image = phantom((1, model.spec.channels, 32, 2 * overlap + 96)).clip(-1024)
        inner = (..., slice(overlap, -overlap))
        assert max_error(run(image[..., 32:-32])[inner], run(image)[..., 32:-32][inner]) < 0.01


@pytest.mark.parametrize("name", [name for name in networks.NETWORKS if name != "transct-ldct"])
def test_it_trains_and_its_checkpoint_loads(tmp_path, name):
    arguments = SMALLER.get(name, {}) | ({"channels": 1} if name in ("dran", "rescnn") else {})
    recipe = {"network": name, "steps": 1, "batch": 2, "patch": 32, "arguments": arguments}
    lines = [f"{key} = {json.dumps(value)}" for key, value in recipe.items() if key != "arguments"]
    lines += [f"arguments.{key} = {json.dumps(value)}" for key, value in arguments.items()]
    (tmp_path / "recipe.toml").write_text("\n".join(lines))
    low = phantom((2, 1, 48, 48), 1)[:, 0]
    np.savez(tmp_path / "pairs.npz", low=low, full=np.random.default_rng(0).normal(low, 10))
    saved = toolkit.train_model(tmp_path / "recipe.toml", tmp_path / "pairs.npz", tmp_path / "run")
    assert np.isfinite(Eager(resolve(saved).module).run(low[:, None])).all()
