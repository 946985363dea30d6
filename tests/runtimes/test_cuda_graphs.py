"""Recording a PyTorch module as a CUDA graph, with stand-ins for torch's calls."""

import gc
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from toolkit import ToolkitError, ToolkitWarning, UnavailableError
from toolkit.runtimes import torch as runtime


@pytest.fixture
def cuda(monkeypatch):
    names = ("stream", "graph", "CUDAGraph", "get_sync_debug_mode", "set_sync_debug_mode")
    calls = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    for name, stand_in in calls.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    calls["stream"].return_value = mock.MagicMock()
    calls["graph"].return_value = mock.MagicMock()
    return SimpleNamespace(**calls)


def test_a_model_is_recorded_once_and_then_only_replayed(cuda):
    events = []

    @contextmanager
    def graph(_, stream, **options):
        events.append(f"record on {stream}")
        yield
        events.append("end")

    cuda.graph.side_effect = graph
    cuda.CUDAGraph.return_value.replay.side_effect = lambda: events.append("replay")
    launch = runtime._captured(lambda: events.append("model"), "ours")
    launch()
    launch()
    assert events == ["model", "record on ours", "model", "end", "replay", "replay"]


def test_a_model_that_waits_for_the_gpu_is_not_recorded(cuda):
    modes = ["the caller's"]
    cuda.get_sync_debug_mode.side_effect = lambda: modes[-1]
    cuda.set_sync_debug_mode.side_effect = modes.append

    def step():
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    with pytest.warns(ToolkitWarning, match="without a CUDA graph"):
        assert runtime._captured(step, "stream") is step
    assert not cuda.graph.called and modes[-1] == "the caller's"


def test_a_capture_is_outside_inference_mode_and_pauses_the_collector(cuda):
    seen = []

    @contextmanager
    def graph(*arguments, **options):
        seen.append((torch.is_inference_mode_enabled(), gc.isenabled()))
        yield

    cuda.graph.side_effect = graph
    with torch.inference_mode():
        runtime._captured(mock.Mock(), "stream")
    assert seen == [(False, False)] and gc.isenabled()


def test_a_failed_capture_is_not_blamed_on_the_size(cuda):
    step = mock.Mock(side_effect=[None, RuntimeError("operation not permitted when capturing")])
    with pytest.raises(ToolkitError, match="as a CUDA graph: operation not permitted") as caught:
        runtime._captured(step, "stream")
    assert "--multiple" not in str(caught.value) and gc.isenabled()


@pytest.mark.parametrize(
    "module",
    [
        mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")),
        mock.Mock(side_effect=RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
        lambda x: x.new_empty(2**56),
    ],
)
def test_a_lack_of_memory_is_called_that(module):
    with pytest.raises(UnavailableError, match="not enough memory"):
        runtime.Eager(module).run(np.zeros((1, 1, 16, 16), np.float32))
