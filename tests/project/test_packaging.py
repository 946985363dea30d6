import os
import subprocess
import sys
import zipfile
from pathlib import Path

import toolkit

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_only_the_package_and_exports_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        tops = {name.partition("/")[0] for name in names}
        wheel.extractall(tmp_path / "site")
    assert tops == {"toolkit", f"denoise_toolkit-{toolkit.__version__}.dist-info"}
    for folder, home in (("train", "train/recipes"), ("benchmarks/suites", "bench/suites")):
        files = [file.relative_to(ROOT / folder) for file in (ROOT / folder).rglob("*.toml")]
        assert files and {f"toolkit/{home}/{file}" for file in files} <= names
    assert {"toolkit/reporting/page.html", "toolkit/reporting/viewer.js"} <= names
    # A bare install has none of the extras.
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['onnxruntime', 'tensorrt_rtx', 'skimage', 'scipy']))\n"
        "import toolkit.cli.main\n"
        "assert 'site' in toolkit.__file__.split('/')\n"
        "toolkit.cli.main.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "export", "--res", "32"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "Verified on openvino:" in done.stdout
    # Only progress: no library's warning, nor nanobind's list of what outlived Python.
    assert done.stderr.splitlines() == ["Tracing", "Verifying on openvino"]
    assert (tmp_path / "ct-dfds.onnx").is_file()


def test_every_public_name_resolves():
    for name in toolkit.__all__:
        assert getattr(toolkit, name).__name__ == name
