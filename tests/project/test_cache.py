import shutil
import subprocess
import sys
from pathlib import Path

import toolkit

KEY = (
    "from toolkit import cache; from toolkit.compiler.pipeline import CODE;"
    "print(cache.key('a graph', code=CODE))"
)


def test_only_the_code_that_makes_an_entry_outdates_it(tmp_path):
    shutil.copytree(Path(toolkit.__file__).parent, tmp_path / "toolkit")
    keys = []
    for edited in "cli/main.py", "images/tiff.py", "compiler/passes/manager.py":
        with (tmp_path / "toolkit" / edited).open("a") as file:
            file.write("# An edit.\n")
        keys.append(subprocess.check_output([sys.executable, "-c", KEY], cwd=tmp_path))
    assert keys[0] == keys[1] != keys[2]
