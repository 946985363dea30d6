import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.torch

from helpers import cli, python, write_ct
from toolkit.api.doctor import check_runtime

HAS_GPU = any(check_runtime(name, "cuda").ok for name in ("torch", "onnxruntime", "tensorrt"))


@pytest.fixture
def folder(tmp_path, tiny):
    write_ct(tmp_path / "in/1.dcm", np.zeros((40, 56), np.int16))
    (tmp_path / "taken.onnx").write_text("mine")
    (tmp_path / "cut.safetensors").write_bytes(tiny.read_bytes()[:-100])
    tensors = safetensors.torch.load_file(tiny)
    del tensors["tail.bias"]
    with safetensors.safe_open(tiny, "pt") as file:
        safetensors.torch.save_file(tensors, tmp_path / "lacking.safetensors", file.metadata())
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export lacking.safetensors", "missing: tail.bias"),
        ("export cut.safetensors", "cut.safetensors is corrupt"),
        pytest.param(
            "denoise in -o out --device cuda",
            "Nothing here can run on cuda",
            marks=pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU"),
        ),
        ("denoise in -o out --model {models}:AlwaysNan --range -1024 3072", "NaN"),
        ("export -o taken.onnx", "taken.onnx already exists"),
        ("denoise in -o taken.onnx", "taken.onnx already exists"),
        ("bench --json taken.onnx", "taken.onnx already exists"),
        ("denoise [/bold] -o out", "[/bold] does not exist"),
        ("export -o taken.onnx/m.onnx", "Cannot write in"),
    ],
)
def test_a_fault_gives_one_message_and_exit_1_and_writes_nothing(
    folder, user_models, command, message
):
    before = contents(folder)
    done = cli(*(word.format(models=user_models) for word in command.split()), cwd=folder)
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("Error: ") == 1 and "Traceback" not in done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("command", ["export --res big", "denoise in", "nope", "bench --runs 0"])
def test_wrong_usage_exits_2(command):
    assert cli(*command.split()).returncode == 2


def test_help_models_and_the_import_leave_torch_alone():
    shown = python(
        "import sys\n"
        "from toolkit.cli.main import app\n"
        "for words in ['--help'], ['export', '--help'], ['models']:\n"
        "    app(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert "ct-dfds" in shown and "-1400 to 3071 HU" in shown


def test_doctor_covers_every_runtime():
    done = cli("doctor")
    assert done.returncode == 0
    for check in ("openvino on cpu", "torch on cuda", "tensorrt on cuda", "engine building"):
        assert check in done.stdout


def test_eval_prints_its_window(tmp_path, tiny_fixed):
    np.savez(tmp_path / "p.npz", low=np.full((1, 40, 56), 10), full=np.zeros((1, 40, 56)))
    done = cli("eval", tiny_fixed, "--data", tmp_path, "--window", -160, 240)
    assert "32.04" in done.stdout and "[-160, 240] HU" in done.stdout


def test_a_terminated_run_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "toolkit", "export"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "Tracing\n"
        assert list(tmp_path.iterdir())
        process.send_signal(signal.SIGTERM)
        assert process.wait() != 0
    assert not list(tmp_path.iterdir())
