# Each target sets up the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
PYTEST = -m pytest -n auto --maxprocesses 4 --dist loadfile

# The test environment is installed without bytecode, so Python has to be allowed to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint environments clean

demo: .venv/ready
	.venv/bin/retiarii demo

# Cheap tests of every package, which start few processes and neither Ray nor a browser.
QUICK_TESTS = \
	tests/test_layout.py \
	tests/test_torch_names.py \
	tests/released/test_api.py \
	tests/space \
	tests/mutators/test_history.py \
	tests/strategy/test_stopping.py \
	tests/strategy/test_strategies.py \
	tests/experiment/test_commands.py \
	tests/experiment/test_config.py \
	tests/experiment/test_limits.py::test_other_limits \
	tests/experiment/test_search.py \
	tests/experiment/test_store.py \
	tests/engines/test_local.py \
	tests/engines/test_placement.py \
	tests/engines/test_transfer.py \
	tests/profiler/test_kernels.py \
	tests/profiler/test_profile.py \
	tests/profiler/fx/test_info.py \
	tests/checkpoint/test_in_a_search.py::test_rejections_say_why \
	tests/checkpoint/test_same_training.py::test_autocast_and_a_second_backward \
	tests/lightning/test_profiling.py \
	tests/oneshot/test_search.py::test_warmup_leaves_the_architecture_alone \
	tests/oneshot/test_supernet.py \
	tests/oneshot/test_trainers.py::test_a_controller_on_its_own \
	tests/report/test_document.py \
	tests/compat/test_choices.py \
	tests/compat/test_old_scripts.py::test_every_old_name_resolves_and_the_rest_name_a_replacement \
	tests/compat/test_nni3_spaces.py::test_a_broken_constraint_rejects_the_candidate \
	tests/test_docs.py::test_links \
	tests/test_docs.py::test_the_source_paths_that_a_page_names_exist

quick: .venv-test/ready
	.venv-test/bin/python -m pytest -q $(QUICK_TESTS)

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
