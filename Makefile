# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One more than the cores, since the tests often wait for a server.
TEST_PROCESSES ?= $(shell cores=$$(nproc); echo $$((cores < 8 ? cores + 1 : 8)))

.PHONY: demo test test-frameworks test-gpu lint benchmark benchmark-peers clean

demo: $(VENV)/.torch
	$(BIN)/tiercache demo

test: $(VENV)/.dev
	$(BIN)/python -m compileall -q tiercache adapters benchmarks
	$(BIN)/pytest -q -n $(TEST_PROCESSES) --ignore tests/frameworks

# The MDS and LitData libraries come without their requirements, which would bring torchvision and an older NumPy.
test-frameworks:
	$(MAKE) VENV=$(VENV)-frameworks $(VENV)-frameworks/.dev-frameworks
	$(VENV)-frameworks/bin/pip install -q -c constraints.txt --no-deps litdata mosaicml-streaming
	$(VENV)-frameworks/bin/pytest -q tests/frameworks

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

benchmark-peers: $(VENV)-peers/.installed
	$(VENV)-peers/bin/python -m benchmarks.peers $(ONLY)

$(VENV)-peers/.installed: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/pip install -q -r benchmarks/peers/requirements.txt -e .
	touch $@

clean:
	rm -rf $(VENV) $(VENV)-frameworks $(VENV)-peers .benchmark-data

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is the extra that it stands for.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[torch,$*]'
	touch $@
