# Every target installs what it needs into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n 2 --dist loadfile

.PHONY: demo test test-slow lint docs peers speed

demo: .venv/.core
	"$(BIN)/svckit" demo

test: .venv/.dev
	$(PYTEST) -m "not slow"

# Long simulations, multi-process runs and tests that download a model.
test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports"
	"$(BIN)/mypy"

docs: .venv/.dev
	"$(BIN)/sphinx-build" -q -W docs docs/_build

# TorchCP, MAPIE and crepes: the benchmarks need them, and the tests use them as oracles.
peers: .venv/.peers

# Every CPU speed table of docs/benchmarks.md. Run it on an idle machine.
speed: .venv/.peers
	for name in core metric adjuster command loss loop; do \
		"$(BIN)/python" examples/benchmarks/$${name}_speed.py || exit; \
	done
	"$(BIN)/python" examples/benchmarks/every_feature.py
	"$(BIN)/python" examples/benchmarks/large_files.py

.venv/.core: setup.cfg
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable ".[train,pretrained,dask,dev]"
	touch $@

# torchsort builds for CUDA wherever it finds nvcc. TorchCP's graph and llm packages do not import on
# PyTorch 2.16, so a .pth file replaces them with empty modules (docs/migrating.md).
.venv/.peers: .venv/.dev
	$(PIP) mapie crepes setuptools wheel ninja
	$(PIP) --no-deps torchcp==1.2.1
	PATH="$(BIN)$$(echo "$$PATH" | tr : '\n' | while read -r d; do [ -e "$$d/nvcc" ] || printf ':%s' "$$d"; done)" \
		$(PIP) --no-deps --no-build-isolation torchsort
	echo 'import sys, types; sys.modules.update({n: types.ModuleType(n) for n in ("torchcp.graph", "torchcp.llm")})' \
		>"$$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torchcp_classification_only.pth"
	touch $@
