PYTHON ?= python3
# Development is pinned to one torch; the package itself takes 2.11 or newer.
TORCH ?= torch==2.13.0
MINUTES ?= 10
BIN := .venv/bin
# Installs the extras $(1) and holds torch's build. uv takes seconds where pip takes minutes, but does not read
# pip's settings, so pip follows if it fails. Python compiles what the tests import, a small part of the whole.
install = set -- $$($(BIN)/pip list --format=freeze | grep '^torch==') --quiet --editable ".[$(1)]"; \
	$(BIN)/python -m uv pip install "$$@" || $(BIN)/pip install --no-compile "$$@"
# Where the emulated GPU cannot be built, its tests are skipped with the reason, unless REQUIRE_EMULATOR is set.
EMULATOR := $(BIN)/python -m tests.emulated_gpu $(if $(REQUIRE_EMULATOR),,--or-skip)
# Each launch of ranks starts a fresh Python, which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs families hunt faults promises installs demo test test-emulated test-gpu sweeps waits kills reference lint bench bench-full bench-gate

demo: .venv/runtime
	$(BIN)/purescale train

test: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal
	$(MAKE) --no-print-directory test-emulated

test-emulated: .venv/dev
	$(EMULATOR) $(BIN)/python -m pytest -m "gpu and not exhaustive" -n 2 --dist worksteal tests/gpu

test-gpu: .venv/dev
	$(BIN)/python -m pytest -m gpu -rs tests/gpu

sweeps: .venv/dev
	$(call install,oracles)
	$(BIN)/python -m pytest -m exhaustive -n 2 --dist worksteal
	$(EMULATOR) $(BIN)/python -m pytest -m "gpu and exhaustive" tests/gpu

waits: .venv/dev
	$(BIN)/python -m tests.emulated_gpu $(BIN)/python -m tests.gpu.remove_waits

reference: .venv/dev
	$(BIN)/python docs/reference.py
	$(BIN)/python -m tests.jobs.combinations

# The pages link to files all over the checkout, so MkDocs gets a folder of links with the same shape.
docs: .venv/torch
	$(call install,docs)
	mkdir -p build/pages
	ln -sf $(addprefix ../../,README.md CHANGELOG.md LICENSE benchmarks docs examples purescale) build/pages
	$(BIN)/mkdocs build

families: .venv/dev
	$(BIN)/python -m tests.real_models.walk

kills: .venv/dev
	$(BIN)/python -m tests.checkpoint.test_kills 50

hunt: .venv/dev
	$(BIN)/python -m tests.jobs.hunt $(MINUTES)

faults: .venv/dev
	$(BIN)/python -m pytest tests/test_faults.py -m ""

promises: .venv/dev
	$(BIN)/python -m pytest tests/test_promises.py -m ""

# From a wheel, then from a git URL, in a new environment outside the checkout.
installs:
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && cd $$folder && unset PYTHONPATH && \
	$(PYTHON) -m venv . && bin/pip wheel --quiet --no-deps "git+file://$(CURDIR)" && \
	for source in purescale-*.whl "git+file://$(CURDIR)"; do \
		bin/pip install --quiet --no-compile "$(TORCH)" "$$source" && bin/purescale train --steps 2 && \
		bin/pip uninstall --quiet --yes purescale || exit; \
	done

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks run --record
	$(BIN)/python -m benchmarks docs
	$(MAKE) --no-print-directory families

bench-full: .venv/dev
	$(BIN)/python -m benchmarks run --full --record
	$(BIN)/python -m benchmarks docs

bench-gate: .venv/dev
	$(BIN)/python -m benchmarks gate

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

# The very build of torch is fixed first, or pip may trade it for a CUDA one while it resolves the rest.
.venv/torch: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" uv
	touch $@

.venv/dev: .venv/torch
	$(call install,dev)
	touch .venv/runtime $@
