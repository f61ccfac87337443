# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One more than the cores, since the tests often wait for a server.
TEST_PROCESSES ?= $(shell cores=$$(nproc); echo $$((cores < 8 ? cores + 1 : 8)))
# An install compiles these.
C_SOURCES := hatch_build.py $(wildcard tiercache/_native/*.[ch])
MAIN_TESTS := --ignore tests/frameworks --ignore tests/vision --ignore tests/native
TEST_TOOLS := psutil pytest pytest-timeout
LOWEST_EXTRAS := audio,azure,delta,fsspec,gcs,hdf5,litdata,mds,parquet,safetensors,tfrecord,tiff,webdataset
LOWEST_TESTS := tests/end_to_end/test_main_job.py tests/end_to_end/released tests/formats tests/decoders tests/origins \
	tests/base/test_settings.py tests/cost/test_reports.py tests/dashboard/test_metrics.py tests/adapters/test_fsspec.py

.PHONY: demo test test-slow test-native test-frameworks test-lowest test-pythons test-gpu lint docs benchmark benchmark-peers clean

demo: $(VENV)/.torch
	$(BIN)/tiercache demo

test: $(VENV)/.dev
	$(BIN)/python -m compileall -q tiercache adapters benchmarks
	$(BIN)/pytest -q -n $(TEST_PROCESSES) $(MAIN_TESTS) -m 'not slow'

# The tests of the main suite that take seconds each, mostly because they start many processes.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n $(TEST_PROCESSES) $(MAIN_TESTS) -m slow

# These compile the C module several times: with the sanitizers, and as users install it.
test-native: $(VENV)/.dev
	$(BIN)/pytest -q -n $(TEST_PROCESSES) tests/native

# The MDS and LitData libraries come without their requirements, which would bring torchvision and an older NumPy.
test-frameworks: $(VENV)-vision/.installed
	$(MAKE) VENV=$(VENV)-frameworks $(VENV)-frameworks/.dev-frameworks
	$(VENV)-frameworks/bin/pip install -q -c constraints.txt --no-deps litdata mosaicml-streaming
	$(VENV)-frameworks/bin/pytest -q tests/frameworks
	$(VENV)-vision/bin/pytest -q tests/vision

# torchvision needs the very build of torch that it was made for, so it has an environment of its own.
$(VENV)-vision/.installed: pyproject.toml $(C_SOURCES)
	$(PYTHON) -m venv $(VENV)-vision
	$(VENV)-vision/bin/pip install -q torch==2.14.1 torchvision==0.29.1 $(TEST_TOOLS) -e .
	touch $@

# The lowest version that pyproject.toml allows of each requirement, but for the frameworks.
test-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	$(VENV)-lowest/bin/pip install -q -c constraints.txt uv torch trustme azure-storage-blob pytest-xdist $(TEST_TOOLS)
	$(VENV)-lowest/bin/uv pip install -q --python $(VENV)-lowest --upgrade --resolution lowest-direct -e '.[$(LOWEST_EXTRAS)]'
	$(VENV)-lowest/bin/pytest -q -n $(TEST_PROCESSES) $(LOWEST_TESTS)

# conda-forge's builds of Python: two common versions, and the newest. It needs micromamba.
test-pythons:
	set -e; for python in python=3.11 python=3.12 python; do \
		prefix="$$PWD/$(VENV)-conda-$${python#*=}"; \
		[ -d "$$prefix" ] || micromamba create -y -q -p "$$prefix" -c conda-forge "$$python" pip; \
		"$$prefix/bin/python" -m pip install -q $(TEST_TOOLS) -e .; \
		"$$prefix/bin/python" -c 'from tiercache._decoders.images import jpeg; assert jpeg.has_library()'; \
		"$$prefix/bin/python" -m pytest -q tests/end_to_end/test_main_job.py tests/base/test_portability.py; \
	done

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/make_api.py

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

benchmark-peers: $(VENV)-peers/.installed
	$(VENV)-peers/bin/python -m benchmarks.peers $(ONLY)

$(VENV)-peers/.installed: pyproject.toml benchmarks/peers/requirements.txt $(C_SOURCES)
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/pip install -q -r benchmarks/peers/requirements.txt -e .
	touch $@

clean:
	rm -rf $(VENV) $(VENV)-* .benchmark-data tiercache/_native/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is the extra that it stands for.
$(VENV)/.%: pyproject.toml constraints.txt $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[torch,$*]'
	touch $@
