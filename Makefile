PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# mypy needs the installed shape, in which the top-level folders are inside the package.
LINKS := build/links
LAYERS := kernels runtime interop benchmarks
WINDOWS_TESTS := tests/asm tests/simd tests/expr tests/runtime tests/interop/onnx/test_session.py

.PHONY: demo test test-windows fuzz measure lint types clean

demo: $(VENV)/installed
	$(BIN)/jitgen demo

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-windows: $(VENV)/installed
	PIP=$(BIN)/pip tools/test_windows.sh -n 2 --best-isa-only $(WINDOWS_TESTS) $(ARGS)

fuzz: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --fuzz $(ARGS)

measure: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --editable '.[measure]'
	$(BIN)/python -m tools.speed.measure $(ARGS)
	$(BIN)/python -m tools.speed.figures

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(VENV)/installed-dev
	rm -rf $(LINKS) && mkdir -p $(LINKS)/jitgen
	for path in $(filter-out jitgen/_peachpy jitgen/__pycache__,$(wildcard jitgen/*)) $(LAYERS); \
		do ln -s "$(CURDIR)/$$path" $(LINKS)/jitgen/; done
	cd $(LINKS) && "$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" jitgen "$(CURDIR)/bundle_peachpy.py" "$(CURDIR)/setup.py"

clean:
	rm -rf build dist *.egg-info jitgen/_peachpy $(VENV)/installed $(VENV)/installed-dev

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jitgen needs Python 3.11 or newer: try make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
