"""Each script in `examples/` runs, and prints what it promises."""

import pytest

from tests.conftest import ROOT
from tests.programs import assert_searches_worked, run_here

PRINTS = {
    'custom_strategy.py': "'depth':",
    'fit_to_memory.py': 'Same gradients: True',
    'lightning_search.py': 'The best model reads a',
    'oneshot_search.py': 'The best within 3,000 parameters: {',
    'resnet_mutators.py': 'report.html',
    'search.py': 'report.html',
}
# tests/compat/test_old_scripts.py starts the first through `retiarii run`, and tests/huggingface has the second.
RUN_ELSEWHERE = {'nni2_script.py', 'lora_search.py'}


@pytest.mark.parametrize('name', sorted({path.name for path in (ROOT / 'examples').glob('*.py')} - RUN_ELSEWHERE))
def test_an_example_runs(name, tmp_path, monkeypatch, capfd):
    path = ROOT / 'examples' / name
    if 'import torchvision' in path.read_text():
        pytest.importorskip('torchvision')
    run_here(path, tmp_path, monkeypatch)
    output = ''.join(capfd.readouterr())
    assert PRINTS[name] in output
    assert 'Traceback' not in output
    assert_searches_worked(tmp_path)
