# Each target sets up the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
PYTEST = -m pytest -n auto --maxprocesses 4 --dist loadfile

# The test environment is installed without bytecode, so Python has to be allowed to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint environments clean

demo: .venv/ready
	.venv/bin/retiarii demo

# Everything on the newer torch, then what depends on torch's internals on the older one.
test: environments
	.venv-test/bin/python $(PYTEST)
	.venv/bin/python $(PYTEST) tests/profiler

# mypy does not follow the package_dir mapping of setup.cfg, so it gets a tree of links.
lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	rm -rf .mypy-tree/retiarii_py && mkdir -p .mypy-tree/retiarii_py
	ln -s "$$PWD"/retiarii_py/* "$$PWD"/engines "$$PWD"/mutators .mypy-tree/retiarii_py
	cd .mypy-tree && ../.venv-test/bin/mypy --config-file ../pyproject.toml -p retiarii_py

environments:
	$(MAKE) --no-print-directory -j2 .venv/ready .venv-test/ready

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q torch==2.13.0 pytest pytest-timeout pytest-xdist -e .
	touch $@

.venv-test/ready: setup.cfg
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install -q --no-compile torch==2.14.1 torchvision==0.29.1 -e '.[test]'
	touch $@

clean:
	rm -rf .venv .venv-test .mypy-tree build dist *.egg-info
