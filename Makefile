# Each target makes its own pinned environment in .venv.
# To use an interpreter that has torch already: make test-gpu PYTHON=python3

NATIVE = setup.py $(wildcard csrc/*.[ch] csrc/*.py)
BUILT = kvstore/_native.abi3.so

ifeq ($(origin PYTHON),command line)
RUNTIME = $(BUILT)
DEV = $(BUILT)
else
PYTHON = .venv/bin/python
RUNTIME = .venv/runtime
DEV = .venv/runtime .venv/dev
endif

PIP = .venv/bin/python -m pip install --quiet

.PHONY: demo test test-gpu bench lint clean

demo: $(RUNTIME)
	$(PYTHON) -m kvstore replay

test: $(DEV)
	$(PYTHON) -m pytest

test-gpu: $(DEV)
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this torch sees no GPU'"
	$(PYTHON) -m pytest -m gpu

bench: $(DEV)
	$(PYTHON) -m bench $(ONLY)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

clean:
	rm -rf .venv build dist *.egg-info $(BUILT)

.venv/runtime: requirements.txt pyproject.toml $(NATIVE)
	python3 -m venv .venv
	$(PIP) -r requirements.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

.venv/dev: requirements-dev.txt | .venv/runtime
	$(PIP) -r requirements-dev.txt
	touch $@

$(BUILT): $(NATIVE)
	$(PYTHON) setup.py --quiet build_ext --inplace --force
