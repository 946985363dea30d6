"""Exports each shipped model for any size, to toolkit/weights/. Run it after changing either.

With these graphs, the first use of a shipped model needs neither PyTorch nor tracing.
"""

import tempfile
from pathlib import Path

import onnx

import toolkit
from toolkit.models import SHIPPED, WEIGHTS

FEWEST_BYTES = 256


def main() -> None:
    for name in SHIPPED:
        with tempfile.TemporaryDirectory() as folder:
            model = onnx.load(toolkit.export_model(name, Path(folder, "model.onnx")).path)
        checkpoint = WEIGHTS / f"{name}.safetensors"
        content = checkpoint.read_bytes()
        # What the checkpoint holds already is not stored again.
        for tensor in model.graph.initializer:
            size = len(tensor.raw_data)
            if size >= FEWEST_BYTES and (offset := content.find(tensor.raw_data)) >= 0:
                onnx.external_data_helper.set_external_data(tensor, checkpoint.name, offset, size)
                tensor.ClearField("raw_data")
        (WEIGHTS / f"{name}.onnx").write_bytes(model.SerializeToString())
        print(f"Wrote {name}.onnx")


if __name__ == "__main__":
    main()
