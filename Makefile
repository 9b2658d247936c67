PYTHON ?= python3
BIN := .venv/bin
# The tests' models are too small to keep two threads busy, so two processes are quicker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
BENCH ?= rollout small precision training data simulator images text control policies robot quantizers one_pass agent

# Nothing is compiled at install, so without cached bytecode each of the tests' processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench gpu-check

# Each run goes into a new folder, because train.py never overwrites one.
DEMO := $(shell n=runs/demo; i=1; while [ -e $$n ] || [ -e $$n-tokenizer ]; do i=$$((i + 1)); n=runs/demo-$$i; done; echo $$n)

demo: .venv/.required
	@echo "Training a tokenizer and a world model from scratch, into $(DEMO). This takes up to 15 minutes on 2 cores."
	$(BIN)/python train.py --config demo-tokenizer train.out=$(DEMO)-tokenizer
	$(BIN)/python train.py --config demo model.tokenizer=$(DEMO)-tokenizer train.out=$(DEMO)
	$(BIN)/python eval.py --model $(DEMO) --data pushing --lpips off --fvd off --out $(DEMO)/eval
	$(BIN)/python sample.py --model $(DEMO) --out $(DEMO)/rollout.gif

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	for name in $(BENCH); do PYTHONPATH=tests $(BIN)/python -u -m bench.$$name || exit 1; done

# It runs on the machine's own Python, whose torch was built for its GPU, and installs nothing.
# With no GPU, STAND_INS=1 runs the same checks on a CPU. CHECKS="graphs speed" runs only those.
gpu-check:
	PYTHONPATH=tests $(PYTHON) -m gpu_check $(if $(STAND_INS),--stand-ins) $(CHECKS)

# Most of the installed modules are never imported, so compiling them all would only slow the install.
.venv/.required: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -r requirements.txt
	touch $@

.venv/.tests: tests/requirements.txt .venv/.required
	$(BIN)/pip install --no-compile -r tests/requirements.txt
	touch $@

.venv/.bench: tests/bench/requirements.txt .venv/.tests
	$(BIN)/pip install --no-compile --no-deps -r tests/bench/requirements.txt
	touch $@
