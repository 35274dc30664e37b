# Each target sets up the environment that it needs. PYTHON must be 3.10 or later.
PYTHON ?= python3
# Only test-oldest needs this. mamba and conda do as well.
CONDA ?= $(notdir $(firstword $(shell command -v micromamba || command -v mamba || command -v conda)))
PYTEST = -m pytest -n auto --maxprocesses 4 --dist loadfile

# The test environment is installed without bytecode, so Python has to be allowed to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-oldest lint environments clean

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

# Everything on the newest torch. Then, with no extra installed, the rules that differ in the torch before it.
test: environments
	.venv-test/bin/python $(PYTEST)
	.venv/bin/python $(PYTEST) tests/test_torch_names.py tests/profiler/test_torch_tables.py tests/profiler/test_kernels.py

# What depends on torch's internals, and each main job once, with every dependency at its lower bound.
OLDEST_TESTS = \
	tests/test_torch_names.py \
	tests/profiler \
	tests/checkpoint \
	tests/engines/test_payload.py \
	tests/engines/test_fresh_workers.py::test_every_trial_of_an_ordinary_script_is_like_the_first \
	tests/experiment/test_earlier_runs.py::test_a_dataframe_has_a_column_for_every_name \
	tests/experiment/test_search.py \
	tests/lightning/test_profiling.py \
	tests/lightning/test_training.py::test_classification_reports_each_validation_and_keeps_the_weights \
	tests/oneshot/test_trainers.py \
	tests/report/test_document.py \
	tests/report/test_drawings.py::test_nodes_have_shapes_memory_and_wiring \
	tests/strategy/test_costs.py::test_a_cost_as_second_objective_draws_the_search_to_the_front

# These are slow, and show nothing about versions that their neighbours do not.
NOT_ON_OLDEST = test_a_long_chain_nests_deeply or Looping or test_rotor

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) $(OLDEST_TESTS) -k 'not ($(NOT_ON_OLDEST))'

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

# conda-forge has the old Python, and a torch without CUDA that is a tenth of the size of PyPI's.
LOWER_BOUNDS = $(shell sed -n '/^install_requires/,/^$$/s/>=\([^,]*\).*/==\1/p' setup.cfg)
OLDEST_PYTHON = $(shell sed -n 's/^python_requires = >=//p' setup.cfg)
OLDEST_TORCH = $(patsubst torch==%,%,$(filter torch==%,$(LOWER_BOUNDS)))

.venv-oldest/ready: setup.cfg
	$(if $(CONDA),,$(error test-oldest needs micromamba, mamba or conda))
	rm -rf .venv-oldest
	$(CONDA) create -q -y -p "$$PWD"/.venv-oldest --override-channels -c conda-forge \
		python=$(OLDEST_PYTHON) pytorch-cpu==$(OLDEST_TORCH) nomkl pip
	.venv-oldest/bin/python -m pip install -q --no-compile $(LOWER_BOUNDS) pytest pytest-timeout pytest-xdist -e .
	touch $@

clean:
	rm -rf .venv .venv-test .venv-oldest .mypy-tree build dist *.egg-info
