PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt -e
SAMPLE := from pydicom.data import get_testdata_file as path; \
	print(path('CT_small.dcm', download=False))

.PHONY: demo test

demo: .venv/.demo
	rm -f demo/ct-dfds.onnx demo/denoised.dcm demo/before-after.png
	$(BIN)/toolkit export ct-dfds -o demo/ct-dfds.onnx
	$(BIN)/toolkit denoise "$$($(BIN)/python -c "$(SAMPLE)")" -o demo/denoised.dcm \
		--model demo/ct-dfds.onnx --preview demo/before-after.png
	$(BIN)/toolkit bench --res 512

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu]'
	touch $@

# TensorRT-RTX builds engines without a GPU. Where it has no wheel, the engine tests skip.
RTX := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorrt-rtx,cpu)

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu,jpeg,dev,$(RTX)]'
	touch $@
