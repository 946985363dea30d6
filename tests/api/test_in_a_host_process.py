"""toolkit inside someone else's program: its logging, its forks and its share of the cores."""

import logging
import sys
import threading
import warnings

import numpy as np
import pytest
import torch

import toolkit
from helpers import python
from toolkit import ToolkitError
from toolkit.compiler.onnx.quiet import quiet
from toolkit.runtimes import openvino, threads

FORKS = """
import os, signal, numpy as np, toolkit

def in_child(work):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(np.allclose(work(), expected, atol=0.05), flush=True)
        except toolkit.ToolkitError as error:
            print(str(error).split()[3], flush=True)
        os._exit(0)
    os.wait()

image = np.random.default_rng(0).normal(0, 30, (40, 56))
with toolkit.load({model!r}, runtime="openvino", threads=2) as denoise:
    expected = denoise(image)
    in_child(lambda: denoise(image))
in_child(lambda: toolkit.load({model!r}, runtime="openvino", threads=2)(image))
"""


def test_the_exporter_is_silenced_and_the_host_is_not(caplog, capsys):
    def host(name):
        logging.getLogger(name).warning(name)
        print(name, file=sys.stderr)
        warnings.warn(name, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as seen, quiet():
        logging.getLogger("onnxscript.new").warning("internals")
        host("host")
        (thread := threading.Thread(target=host, args=["onnxscript.host"])).start()
        thread.join()
    names = ["host", "onnxscript.host"]
    assert caplog.messages == capsys.readouterr().err.split() == names
    assert [str(warning.message) for warning in seen] == names


def test_a_child_works_after_a_close_and_is_refused_before_it(tiny_fixed):
    assert python(FORKS.format(model=str(tiny_fixed))).split() == ["forked", "True"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 16),
        ({"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, files, expected):
    for name, text in (files | {"own": "0::/pod/app"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name, value in {"CGROUPS": tmp_path, "OWN_CGROUP": tmp_path / "own"}.items():
        monkeypatch.setattr(threads, name, value)
    monkeypatch.setattr(threads, "_cores", lambda: 64)
    assert threads.thread_count() == expected


def test_the_threads_that_are_asked_for_reach_the_runtime(tiny_onnx, monkeypatch):
    seen, compile_graph = [], openvino._compile

    def noted(graph, shapes, config, *others):
        seen.append(config["INFERENCE_NUM_THREADS"])
        return compile_graph(graph, shapes, config, *others)

    class Counts(torch.nn.Module):
        def forward(self, x):
            return x * 0 + torch.get_num_threads() / 10

    monkeypatch.setattr(openvino, "_compile", noted)
    toolkit.load(tiny_onnx, runtime="openvino", threads=1)(np.zeros((32, 32)))
    assert set(seen) == {1}
    before, counts = (
        torch.get_num_threads(),
        toolkit.load(Counts(), range=(0, 1), runtime="torch", threads=3),
    )
    assert counts(np.zeros((16, 16))) == pytest.approx(0.3) and torch.get_num_threads() == before
    with pytest.raises(ToolkitError, match="0 threads"):
        toolkit.load(tiny_onnx, threads=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 10**30}, "seed"),
        ({"batch": 10**9}, "`batch` patches"),
        ({"arguments": {"width": 10**9}}, "the limit of a number"),
        ({"arguments": {"width": 4096}}, "parameters, and the limit"),
        ({"exclude": ["L129"]}, "no L129 to exclude"),
    ],
)
def test_a_recipe_beyond_a_limit_or_misspelt_is_refused(tmp_path, changes, words):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/L192.npz", full=np.zeros((1, 64, 64)))
    (tmp_path / "r.toml").write_text('network = "waveletdfds"\nsteps = 1')
    with pytest.raises(ToolkitError, match=words):
        toolkit.train_model(
            tmp_path / "r.toml", tmp_path / "data", tmp_path / "run", changes=changes
        )
    assert not (tmp_path / "run").exists()
