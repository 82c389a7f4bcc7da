PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint installed-demo benchmarks long-benchmarks gpu-check demo-model

demo: .venv/.core
	$(BIN)/alma demo

quick: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

installed-demo: .venv/.dev
	scripts/installed-demo.sh $(CURDIR)/$(BIN)/python

benchmarks: .venv/.benchmarks
	$(BIN)/python -m benchmarks

long-benchmarks: .venv/.benchmarks
	$(BIN)/python -m benchmarks.spellings
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.blame

gpu-check:
	scripts/gpu-check.sh $(PYTHON)

demo-model: .venv/.core
	mkdir -p build/demo-photographs
	$(BIN)/python -c "import shutil; from alma import demo; \
	[shutil.copy(demo.photograph_folder() / n, 'build/demo-photographs') for n in demo.TRAINING_PHOTOGRAPHS]"
	$(BIN)/alma train build/demo-photographs --size 32 --crops 8000 --steps 5000 --out build/demo-model
	cp build/demo-model/config.json build/demo-model/model.safetensors src/alma/demo/model/

# torch goes first, so that nothing pulls in a CUDA build of several GB. pip prefers the CPU build
# wherever its settings offer one; see "Install, run and test" in the README.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

# CompressAI would pin an old NumPy, and bring packages that only its data sets and point clouds use.
.venv/.dev .venv/.benchmarks: .venv/.%: .venv/.core
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps -c constraints.txt compressai)
	touch $@
