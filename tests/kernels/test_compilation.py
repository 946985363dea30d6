"""The kernels and the TensorRT plugin, as far as they can be built without a GPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from helpers import assert_within, contract, tiny_network
from toolkit.compiler.onnx.tracing import export_graph
from toolkit.compiler.passes.quantization import halves, layers_of
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom
from toolkit.spec import Reduction
from toolkit.validation.limits import DEFAULT_HU

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
# What one program may have on sm_86 and sm_89.
MOST_SHARED_BYTES = 99 * 1024


def compiling(*arguments, **environment):
    environment = os.environ | environment | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0"])
def test_every_kernel_compiles_without_spills_and_uses_tensor_cores(capability):
    found = compiling(TESTS / "compile_kernels.py", capability)
    assert {name: (use["stack"], use["local"]) for name, use in found.items()} == dict.fromkeys(
        found, (0, 0)
    )
    plugin, _ = found.pop("plugin"), found.pop("finite")
    assert not found.pop("prepare, tile 0")["products"] + found.pop("finish, tile 0")["products"]
    assert len(found) == 10
    assert found["swin 64, heads of 8, fp16, tile 0"]["reg"] <= 128
    for use in found.values():
        assert use["products"] == ["wgmma" if capability == "9.0" else "mma"]
        assert use["shared"] <= MOST_SHARED_BYTES
    # TensorRT passes the inputs, the integers and the output, and nothing else.
    assert plugin["parameters"] == ["u64"] * 4 + ["u32"] * 3 + ["u64"]
    assert not plugin["paths"]


def test_a_graph_with_the_plugin_computes_the_model():
    from toolkit.kernels.triton import swin

    class swin_block(OpRun):
        op_domain = "toolkit"

        def _run(self, *inputs, **attributes):
            assert attributes == {"plugin_namespace": "toolkit", "aot": 1}
            device = "cuda" if torch.cuda.is_available() else "cpu"
            tensors = (torch.tensor(np.ascontiguousarray(x), device=device) for x in inputs)
            return (swin.swin_block(*tensors).run().cpu().numpy(),)

    model, image = contract(tiny_network(width=32)), phantom((1, 1, 16, 28))
    layers = dict.fromkeys(layers_of(model.network), "fp16")
    parts = tuple(f"stages.{stage}.swins.{block}" for stage in (0, 2) for block in (0, 1))
    reduction = Reduction(
        budget=DEFAULT_HU, data_slices=0, layers=layers, held_back={}, fused=parts
    )
    spec = replace(model.spec, size=(16, 28), batch=1, precision="fp16", reduction=reduction)
    proto = onnx.load_from_string(
        export_graph(model, spec, for_cpu=False, qconfig=halves(layers))[0]
    )
    makers = {name: node.op_type for node in proto.graph.node for name in node.output}
    feeders = [makers[n.input[0]] for n in proto.graph.node if n.op_type == "swin_block"]
    assert feeders == ["Transpose", "swin_block"] * 2
    (output,) = ReferenceEvaluator(proto, new_ops=[swin_block]).run(None, {"image": image})
    expected = Eager(model).run(image)
    assert_within(output, expected, 0.005 * np.std(expected - image))


def test_nvidias_plugin_layer_takes_our_definition_and_gets_the_kernel(tmp_path):
    """Its Python and bindings are real. The libraries behind them are empty."""
    if (bindings := importlib.util.find_spec("tensorrt_bindings")) is None:
        pytest.skip("needs tensorrt-cu13-bindings")
    if importlib.util.find_spec("tensorrt") or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and no TensorRT")
    library = Path(bindings.origin).with_name("tensorrt.so")
    listing = subprocess.check_output(["objdump", "-pT", library], text=True).splitlines()
    wanted = ("createInfer", "createNvOnnx", "getNvOnnx", "PluginRegistry", "initLibNv")
    names = [line.split()[-1] for line in listing if "*UND*" in line]
    source = "".join(f"void *{n}() {{ return 0; }}" for n in names if any(w in n for w in wanted))
    for name in (line.split()[-1] for line in listing if "NEEDED" in line and "libnv" in line):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
    found = compiling(TESTS / "drive_plugin.py", LD_LIBRARY_PATH=str(tmp_path))
    assert found == {
        "output": ["HALF", [2, 16, 24, 64]],
        "grid": [12, 1, 1],
        "block": [128, 1, 1],
        "integers": [16, 24, 4],
        "entry": True,
    }
