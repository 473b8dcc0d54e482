PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000

# Set TORCH=torch==X.Y.Z to choose a build of torch. An installed one that is new enough is kept.
TORCH ?= torch

.PHONY: serve test test-long lint clean

serve: $(VENV)/.serve
	$(BIN)/lorafleet serve $(MODEL) --port $(PORT) --lora-modules pirate=examples/pirate $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup $(FLAGS)

test-long: $(VENV)/.dev
	$(BIN)/pytest -m long --timeout 3600 $(FLAGS)

# mypy and import-linter do not follow package-dir, so they are shown the folders as one package.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/lorafleet
	for folder in cluster kernels registry replicas; do ln -sfn ../../../$$folder build/typed/lorafleet/$$folder; done
	cd build/typed && $(abspath $(BIN))/lint-imports --no-logo --no-cache ../../.importlinter
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p lorafleet

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml | $(BIN)/python
	$(BIN)/pip install '$(TORCH)' -e '.[embedded]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install '$(TORCH)' -e '.[embedded,s3,dev]'
	touch $@ $(VENV)/.serve

clean:
	rm -rf build dist *.egg-info
