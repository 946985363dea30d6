"""Which Python the Makefile takes. Each interpreter here is this one, claiming another version."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INTERPRETER = """#!{python}
import os, sys
sys.version_info, sys.executable = {version}, __file__
if sys.argv[1] == "-c":
    exec(sys.argv[2])
elif sys.argv[1] == "--version":
    print("Python %d.%d" % sys.version_info)
elif sys.argv[2] == "venv":
    os.makedirs(".venv/bin")
    os.symlink(__file__, ".venv/bin/python")
else:
    print("pip took", sys.argv[-1])
"""


@pytest.fixture
def make(tmp_path):
    path, checkout = tmp_path / "bin", tmp_path / "checkout"
    path.mkdir()
    checkout.mkdir()
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    for name in ("make", "cat", "echo", "touch", "uname"):
        (path / name).symlink_to(shutil.which(name))

    def run(*arguments, pythons):
        for name, version in pythons.items():
            (path / name).write_text(INTERPRETER.format(python=sys.executable, version=version))
            (path / name).chmod(0o755)
        return subprocess.run(
            ["make", *arguments],
            cwd=checkout,
            env={"PATH": str(path)},
            capture_output=True,
            text=True,
            check=False,
        )

    return run


def test_the_pinned_python_is_preferred_to_the_default(make):
    done = make(".venv/.demo", pythons={"python3": (3, 15), "python3.14": (3, 14)})
    assert "with Python 3.14" in done.stdout and "pip took .[cpu]\n" in done.stdout


@pytest.mark.parametrize("chosen", [[], ["PYTHON=python3"]])
def test_a_later_python_runs_the_demo_without_onnx_runtime_but_not_the_tests(make, chosen):
    pythons = {"python3": (3, 15)} | ({"python3.14": (3, 14)} if chosen else {})
    done = make(".venv/.demo", *chosen, pythons=pythons)
    assert "Leaving out ONNX Runtime" in done.stdout and "pip took .\n" in done.stdout
    done = make(".venv/.test", pythons={})
    assert done.returncode and "has Python 3.15, but this needs Python 3.14" in done.stderr


def test_an_older_python_is_refused(make):
    done = make("demo", pythons={"python3": (3, 12)})
    assert done.returncode and "Found no Python 3.14 or later" in done.stderr


def test_make_gpu_names_every_missing_package_before_it_starts_anything(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    command = ["make", "gpu", f"GPU_PYTHON={tmp_path}/bin/python"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    (advice,) = (line for line in done.stderr.splitlines() if "pip install" in line)
    assert {"msgspec", "platformdirs", "pywavelets", "pydicom"} <= set(advice.split())
    assert done.returncode and not done.stdout
