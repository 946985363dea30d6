MAKEFLAGS += --no-print-directory
PYTHON ?= python3
BIN := .venv/bin
RUNTIME := $(if $(findstring Linux x86_64,$(shell uname -sm)),native,openvino)
SAMPLE := from pydicom.data import get_testdata_file as path; \
	print(path('CT_small.dcm', download=False))

.PHONY: demo test constraints gpu host host-checked

demo: .venv/.demo
	@rm -f demo/ct-dfds.onnx demo/denoised.dcm demo/before-after.png
	@printf '\n1/3 Exporting the model ct-dfds, and verifying it against PyTorch.\n'
	$(BIN)/toolkit export ct-dfds -o demo/ct-dfds.onnx
	@printf '\n2/3 Denoising a real CT slice, which comes with pydicom.\n'
	@cp "$$($(BIN)/python -c "$(SAMPLE)")" demo/slice.dcm
	$(BIN)/toolkit denoise demo/slice.dcm -o demo/denoised.dcm --model demo/ct-dfds.onnx --preview demo/before-after.png
	@printf '\n3/3 Timing a 512x512 slice, beside a plain export.\n'
	$(BIN)/toolkit bench --res 512 --runtime $(RUNTIME)
	@$(ON_WANTED) || echo "This ran without ONNX Runtime, which needs Python $(WANTED)."
	@echo "Open demo/before-after.png: it shows the slice before and after, and what was removed."
	@echo "Next, try your own images, or a report on what the model does to an image:"
	@echo "  $(BIN)/toolkit denoise YOUR_FOLDER -o denoised"
	@echo "  $(BIN)/toolkit report demo/ct-dfds.onnx -o report.html"

# Two test processes of one thread each, which keep the memory that they free.
test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=1000000000 \
		$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Installs nothing: it uses .venv if there is one, and otherwise PYTHON with what that has.
# That is looked up outside this folder, where .python-version does not redirect pyenv.
HOST_PYTHON = $(shell cd / && $(PYTHON) -c 'import sys; print(sys.executable)' 2>/dev/null)
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(HOST_PYTHON),$(PYTHON))
GPU_TESTS := tests/gpu/test_on_hardware.py tests/kernels/test_single_kernels.py \
	tests/kernels/test_whole_networks.py
GPU_RESULTS ?= benchmarks/results/ct-dfds-512-gpu.json
GPU_PROFILE ?= $(basename $(GPU_RESULTS))-profile.json
WITHIN := timeout --signal=INT --kill-after=5

# The limits add up to under ten minutes, and no step's failure stops the next.
gpu:
	@$(GPU_PYTHON) benchmarks/scripts/check_gpu_host.py
	$(GPU_PYTHON) -m toolkit doctor
	@draft=$$(mktemp -d)/results.json; status=0; \
	OMP_NUM_THREADS=2 $(WITHIN) 150 $(GPU_PYTHON) -m pytest -n auto --maxprocesses 12 \
		$(GPU_TESTS) || status=1; \
	$(GPU_PYTHON) -m toolkit bench --res 512 --device cuda --precision fp16 --runs 200 \
		--time-limit 360 --json "$$draft" || status=1; \
	if [ -f "$$draft" ]; then mv "$$draft" "$(GPU_RESULTS)"; echo "Wrote $(GPU_RESULTS)"; fi; \
	$(WITHIN) 45 $(GPU_PYTHON) -m benchmarks.scripts.gpu_profile "$(GPU_PROFILE)" || status=1; \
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

# .venv takes the Python of .python-version, or else a later one, unless PYTHON is given.
WANTED := $(shell cat .python-version)
VERSION := import sys; found, wanted = sys.version_info[:2], ($(subst .,$(shell echo ,),$(WANTED)))
ON_WANTED := $(BIN)/python -c '$(VERSION); sys.exit(found != wanted)'
NEW_ENOUGH := -c '$(VERSION); sys.exit(1) if found < wanted else print(sys.executable)'
CANDIDATES := $(if $(filter file,$(origin PYTHON)),python$(WANTED) python3 python3.15,$(PYTHON))

# Where pyenv lacks that version, its commands work only outside this folder.
$(BIN)/python:
	@for name in $(CANDIDATES); do for folder in . /; do \
		if found=$$(cd $$folder && $$name $(NEW_ENOUGH) 2>/dev/null); then \
			echo "Making .venv with $$("$$found" --version)."; exec "$$found" -m venv .venv; \
		fi; \
	done; done; \
	echo "Found no Python $(WANTED) or later as: $(CANDIDATES)." >&2; \
	echo "Install Python $(WANTED), or give its path: make PYTHON=/path/to/python" >&2; exit 1

PIP := $(BIN)/python -m pip install -qq --progress-bar on -c constraints.txt
ANOTHER_VENV := { echo ".venv has $$($(BIN)/python --version), but this needs Python $(WANTED)." \
	"Install that, delete .venv and run make again." >&2; exit 1; }

# ONNX Runtime and TensorRT have no build for a later Python.
.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	@$(BIN)/python $(NEW_ENOUGH) >/dev/null || $(ANOTHER_VENV)
	@echo "Installing into .venv. The first time, that is about 6 GB on Linux and takes minutes."
	@if $(ON_WANTED); then $(PIP) -e '.[cpu]'; else \
		echo "Leaving out ONNX Runtime, which needs Python $(WANTED)."; $(PIP) -e .; fi
	@touch $@

# TensorRT-RTX builds engines without a GPU. Where it has no wheel, the engine tests skip.
RTX := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorrt-rtx,cpu)
TESTED := '.[cpu,bm3d,ksvd,wavelets,dask,dev,$(RTX)]'
# These would bring a torchvision that does not load beside a CPU build of torch.
TESTED_ALONE := --no-deps spandrel timm

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	@$(ON_WANTED) || $(ANOTHER_VENV)
	$(PIP) -e $(TESTED)
	$(PIP) $(TESTED_ALONE)
	@touch $@ .venv/.demo

# Pins the latest releases that go together, and installs nothing.
RESOLVE := $(BIN)/python -m pip install -qq --dry-run --ignore-installed --report
PINS := import json, sys; \
	found = [p for file in sys.argv[1:] for p in json.load(open(file))["install"]]; \
	pins = [p["metadata"] for p in found if not p["is_direct"]]; \
	print(*sorted(p["name"].lower().replace("_", "-") + "==" + p["version"].split("+")[0] \
		for p in pins), sep="\n")

constraints: | $(BIN)/python
	@$(ON_WANTED) || $(ANOTHER_VENV)
	$(RESOLVE) .venv/tested.json $(TESTED)
	$(RESOLVE) .venv/alone.json $(TESTED_ALONE)
	@pins=$$($(BIN)/python -c '$(PINS)' .venv/tested.json .venv/alone.json) && printf '%s\n' \
		'# The versions that make demo and make test install. Written by make constraints.' \
		"$$pins" > constraints.txt
