PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
ON_DEVICE := tests/simulated
ELSEWHERE := --ignore $(ON_DEVICE)
PYTEST := -m pytest -q -n 2 --dist worksteal
# Plugins of the newer libraries would be found too, and fail to load.
ONLY_OLDEST := -m oldest --disable-plugin-autoload -p xdist
# Each of the tests' many processes would otherwise compile the package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-slow test-oldest evaluate gpu-check single-file lint

demo: .venv/runtime
	$(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		train_dreambooth_lora.py --config data/demo.yaml

# The page, with the miniatures and their photos on offer.
ui: .venv/ui
	$(BIN)/dreambooth-ui ui-output --offer data/offer.yaml

# The simulated device changes its whole process, so its tests have a run of their own.
test: .venv/dev
	$(BIN)/python $(PYTEST) -m "not slow and not evaluation" $(ELSEWHERE)
	$(BIN)/python $(PYTEST) -m "not slow and not evaluation" --simulated $(ON_DEVICE)

test-slow: .venv/dev
	$(BIN)/python $(PYTEST) -m "slow and not evaluation" $(ELSEWHERE)
	$(BIN)/python $(PYTEST) -m "slow and not evaluation" --simulated $(ON_DEVICE)

# Judged trainings, real captioners and real shapes. Run it after a change of the preset, the data or the memory code.
evaluate: .venv/dev
	$(BIN)/python $(PYTEST) -m evaluation $(ELSEWHERE)
	$(BIN)/python $(PYTEST) -m evaluation --simulated $(ON_DEVICE)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python $(PYTEST) $(ONLY_OLDEST) $(ELSEWHERE)
	$(OLDEST)/bin/python $(PYTEST) $(ONLY_OLDEST) --simulated $(ON_DEVICE)

gpu-check: .venv/runtime
	@$(BIN)/python tools/gpu_check.py $(PARTS)

single-file:
	$(PYTHON) tools/single_file.py dist/train_dreambooth_lora.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/runtime: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/ui: .venv/runtime pyproject.toml
	$(BIN)/pip install -e ".[ui]"
	touch $@

.venv/dev: .venv/runtime pyproject.toml
	$(BIN)/pip install -e ".[dev]"
	touch $@

# Each requirement at its lower bound, laid over .venv, which lends torch and the test tools.
$(OLDEST)/installed: .venv/dev
	$(BIN)/python -m venv --clear $(OLDEST)
	echo $(CURDIR)/.venv/lib/python3*/site-packages > $$(echo $(OLDEST)/lib/python3*/site-packages)/newest.pth
	$(OLDEST)/bin/pip install -q --no-warn-conflicts $$(sed -e '/^torch>/d' -e 's/>=/==/' requirements.txt)
	$(OLDEST)/bin/pip install -q --no-deps -e .
	touch $@
