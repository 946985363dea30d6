import gc
import os
from pathlib import Path

import pytest
import torch

import toolkit  # This turns telemetry off before a test imports a runtime.
from helpers import save_checkpoint, tiny_network

# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
# Tracing makes millions of objects that last.
gc.set_threshold(100_000)

SLOWEST = """
every_network engines real_data quantization precision export readme own_networks cpp_host
fusion denoiser compilation single_kernels whole_networks
""".split()  # noqa: SIM905


def pytest_collection_modifyitems(items):
    """Slow files go first, so that the test processes end together."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("TOOLKIT_DATA"):
        pytest.skip("TOOLKIT_DATA is not set")
    return Path(os.environ["TOOLKIT_DATA"], "data").resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small checkpoint whose every weight affects the output."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny") / "tiny.safetensors", tiny_network())


@pytest.fixture(scope="session")
def tiny_onnx(tiny):
    return toolkit.export_model(tiny, tiny.with_name("dynamic.onnx")).path


@pytest.fixture(scope="session")
def tiny_fixed(tiny):
    return toolkit.export_model(tiny, tiny.with_name("fixed.onnx"), res=(40, 56), batch=4).path


@pytest.fixture(scope="session")
def user_models():
    return Path(__file__).with_name("user_models.py")


@pytest.fixture(scope="session")
def unitless(user_models):
    """Gives the arguments of `toolkit.denoise` for a model of `user_models`, without a unit."""
    return lambda name: {"model": f"{user_models}:{name}", "range": (0, 1), "runtime": "torch"}


@pytest.fixture(scope="session")
def identity(user_models):
    """Arguments of `toolkit.denoise` for a model that changes nothing."""
    return {"model": f"{user_models}:Identity", "range": (-1024, 3071), "runtime": "torch"}


@pytest.fixture(scope="session")
def smooth(unitless):
    """Arguments of `toolkit.denoise` for a quick filter that takes no unit."""
    return unitless("Blur")
