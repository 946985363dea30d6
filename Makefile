MAKEFLAGS += --no-print-directory
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints.txt
INSTALL := $(PIP) -e
SAMPLE := from pydicom.data import get_testdata_file as path; \
	print(path('CT_small.dcm', download=False))

.PHONY: demo test gpu host host-checked

demo: .venv/.demo
	rm -f demo/ct-dfds.onnx demo/denoised.dcm demo/before-after.png
	$(BIN)/toolkit export ct-dfds -o demo/ct-dfds.onnx
	$(BIN)/toolkit denoise "$$($(BIN)/python -c "$(SAMPLE)")" -o demo/denoised.dcm \
		--model demo/ct-dfds.onnx --preview demo/before-after.png
	$(BIN)/toolkit bench --res 512

# Two test processes of one thread each, which keep the memory that they free.
test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=1000000000 \
		$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Installs nothing: it uses .venv if there is one, and otherwise PYTHON with what that has.
# The tests get 150 s and the benchmark 300 s, and neither's failure stops the other.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_TESTS := tests/test_kernels.py tests/test_gpu.py
GPU_RESULTS ?= benchmarks/ct-dfds-512-gpu.json

gpu:
	$(GPU_PYTHON) -m toolkit doctor
	@draft=$$(mktemp -d)/results.json; status=0; \
	timeout --signal=INT --kill-after=5 150 $(GPU_PYTHON) -m pytest $(GPU_TESTS) || status=1; \
	$(GPU_PYTHON) -m toolkit bench --res 512 --device cuda --precision fp16 --runs 200 \
		--time-limit 300 --json "$$draft" || status=1; \
	if [ -f "$$draft" ]; then mv "$$draft" "$(GPU_RESULTS)"; echo "Wrote $(GPU_RESULTS)"; fi; \
	rmdir "$${draft%/*}"; exit $$status

# Without ONNXRUNTIME_ROOT, conda-forge gives it, with the JSON and hash libraries.
# TENSORRT_ROOT adds that back end.
DEPS := $(if $(ONNXRUNTIME_ROOT),,build/deps)
CONFIGURE := cmake -S export -DCMAKE_PREFIX_PATH="$(abspath $(DEPS))" \
	-DONNXRUNTIME_ROOT="$(abspath $(or $(ONNXRUNTIME_ROOT),$(DEPS)))" \
	-DTENSORRT_ROOT="$(abspath $(TENSORRT_ROOT))" -DTENSORRT_RUNTIME="$(TENSORRT_RUNTIME)"
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

host: | $(DEPS)
	$(CONFIGURE) -B build/host
	cmake --build build/host -j $(JOBS)

host-checked: | $(DEPS)
	$(CONFIGURE) -B build/checked -DTOOLKIT_CHECKED=ON
	cmake --build build/checked -j $(JOBS)

CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

build/deps:
	@test -n "$(CONDA)" || { echo "Install micromamba, or set ONNXRUNTIME_ROOT." >&2; exit 1; }
	$(CONDA) create -y -q -p "$(abspath $@)" --override-channels -c conda-forge \
		'onnxruntime-cpp=1.24.2=*cpu' nlohmann_json openssl || { rm -rf $@; exit 1; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu]'
	touch $@

# TensorRT-RTX builds engines without a GPU. Where it has no wheel, the engine tests skip.
RTX := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorrt-rtx,cpu)

# spandrel and timm would bring a torchvision that does not load beside a CPU build of torch.
.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu,jpeg,bm3d,ksvd,wavelets,dask,dev,$(RTX)]'
	$(PIP) --no-deps spandrel timm
	touch $@
