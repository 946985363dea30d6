"""Times reading and writing a series against bare pydicom:  python dicom_io.py SERIES

Both sides decode each slice to float32, and write it back. No model runs. The time is that of all
threads together, so overlap counts for nothing.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom

from toolkit.errors import silent
from toolkit.images.scaling import Scale
from toolkit.images.scan import Units
from toolkit.images.stack import Derivation
from toolkit.jobs.run import run
from toolkit.jobs.task import Step


class Unchanged:
    def identity(self, stack):
        return ""

    def start(self, stack, outcome, progress):
        return Step(
            Derivation("Denoised", "Denoised by nothing"), lambda images, *_: iter(images), Scale()
        )

    def close(self):
        pass


def ours(source, output):
    run(source, output, Unchanged(), Units(), silent)


def bare(source, output):
    output.mkdir()
    for path in source.iterdir():
        dataset = pydicom.dcmread(path)
        stored = dataset.pixel_array
        dataset.PixelData = stored.astype(np.float32).astype(stored.dtype).tobytes()
        dataset.save_as(output / path.name)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    times = {bare: [], ours: []}
    for _ in range(9):
        for way, taken in times.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                way(source, Path(folder, "out"))
                taken.append(1e3 * (time.process_time() - start) / len(list(source.iterdir())))
    base, own = map(statistics.median, times.values())
    print(f"Per slice: pydicom {base:.2f} ms, toolkit {own:.2f} ms, {own / base:.2f}x")
