"""The README's commands and code run as they are written, and the manual's links hold."""

import functools
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import cli, python, write_ct
from toolkit.simulation.scenes import phantom

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text("utf-8")
COMMANDS = [
    tuple(shlex.split(line, comments=True))
    for line in re.findall(r"(?m)^toolkit [a-z]+ .*#.*", README)
]
MY_NET = """from torch import nn
class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 3, padding=1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the reader is taken to have."""
    folder = tmp_path_factory.mktemp("readme")
    for z, image in enumerate(phantom((2, 1, 64, 64))[:, 0].clip(-1024, 3071)):
        write_ct(folder / "series" / f"{z}.dcm", image.astype(np.int16), z)
    (folder / "my_net.py").write_text(MY_NET)
    torch.save(torch.nn.Conv2d(1, 1, 3).state_dict(), folder / "net.pth")
    return folder


def test_no_command_is_missed():
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", README)).splitlines()
    others = [line.partition("#")[0].strip() for line in blocks if not line.startswith("toolkit ")]
    # .ci/run runs the first two, and test_packaging.py covers the last.
    assert others == ["make demo", "make test", "pip install ."]
    assert len(COMMANDS) == len(blocks) - len(others)


@functools.cache
def ran(words, folder):
    """After the commands above it whose output it takes."""
    for earlier in COMMANDS[: COMMANDS.index(words)]:
        if output_of(earlier) in words:
            ran(earlier, folder)
    return cli(*words[1:], cwd=folder)


def output_of(words):
    return words[words.index("-o") + 1]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_runs(words, folder):
    if words[-1].endswith(".engine") and not find_spec("tensorrt_rtx"):
        pytest.skip("TensorRT-RTX is not installed")
    assert ran(words, folder).returncode == 0, ran(words, folder).stderr
    assert (folder / output_of(words)).exists()


def test_the_python_example_runs(folder):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", README)
    assert (
        python(f"import os\nos.chdir({str(folder)!r})\n{code}print(clean.shape)")
        == "(2, 1, 64, 64)\n"
    )


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("toolkit/weights/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                f"{page.name}: {link}"
            )
