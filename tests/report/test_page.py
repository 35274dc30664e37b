import io
import json
import math
import shutil
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.report_size import make_run
from retiarii_py import current_trial, report_intermediate_result, strategy
from retiarii_py.cli import main
from retiarii_py.mutators import replay
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.report import document, drawings, write_report
from retiarii_py.store.store import Store
from retiarii_py.trial import Trial, best_trials, pareto_front
from retiarii_py.units import format_bytes, format_count
from tests.released.test_stored import STORED
from tests.report import runs
from tests.report.runs import MARKUP
from tests.report.test_drawings import Activation

Keys = pytest.importorskip('selenium.webdriver').Keys


def test_charts_and_table_hold_the_run(page, copied):
    page.open(copied.report())
    trials, ranked = copied.trials, best_trials(copied.trials, 'maximize')
    rejected = [trial.id for trial in trials if trial.status == 'rejected']
    assert page.trace('by-trial', 'trial') == sorted((trial.id, trial.metric) for trial in ranked)
    assert page.trace('by-trial', 'best so far')[-1] == (trials[-1].id, ranked[0].metric)
    front = [(trial.cost.peak_reserved / 2**20, trial.metric) for trial in pareto_front(trials, 'maximize')]
    assert page.trace('pareto', 'Pareto front') == front
    assert len(page.trace('pareto', 'rejected')) == len(rejected) > 0
    assert 'limit 90.00 MiB' in page.texts('#pareto text')
    curve = page.trace('curves', f'best (trial {ranked[0].id})')
    assert [value for _, value in curve] == pytest.approx(ranked[0].intermediate_metrics)
    generations = len({mutation.trial_id for mutation in ranked[0].history})
    assert page.trace('tree', f'path to the best (trial {ranked[0].id})')[-1][0] == generations
    assert page.texts('#importance .ytick text')[0].strip() == 'width'
    assert {'forward', 'backward', 'optimizer', 'weights', 'activations'} <= set(page.texts('#memory text'))
    assert page.run("return performance.getEntriesByType('resource').length") == 0

    assert page.shown_ids() == [trial.id for trial in ranked] + rejected
    page.find('#trial-table [data-key="params Parameters"]').send_keys(Keys.ENTER)
    assert page.shown_ids() == [trial.id for trial in sorted(trials, key=lambda trial: trial.cost.params)]
    for query, wanted in {
        'width = 16': lambda trial: trial.sample['width'] == 16,
        'metric>0.5 memory<=40MiB': lambda trial: (trial.metric or 0) > 0.5 and trial.cost.peak_reserved <= 40 * 2**20,
        'over the memory limit': lambda trial: trial.id in rejected,
    }.items():
        page.type('#filter', query)
        assert sorted(page.shown_ids()) == [trial.id for trial in trials if wanted(trial)]

    page.type('#compare-second', ranked[-1].id)
    first, second = ranked[0].sample, ranked[-1].sample
    differing = {label for label in first | second if first.get(label) != second.get(label)}
    assert set(page.texts('#differences .differs th')) == differing

    page.find('#theme').click()
    assert page.run("return document.querySelector('#pareto .canvas').layout.paper_bgcolor") == '#181e27'


def test_the_player_steps_scrubs_and_plays_by_keyboard(page, copied, evolved):
    page.open(copied.report())
    best = best_trials(copied.trials, 'maximize')[0]
    slider, earlier = page.find('#step-player input'), evolved.space.nearest({})
    slider.send_keys(Keys.HOME)
    assert page.texts('#architecture .marked') == []
    for mutation, model in zip(best.history, replay(evolved.space, best.history), strict=True):
        slider.send_keys(Keys.ARROW_RIGHT)
        profile = runs.profiler()(model.build())
        figures = [format_bytes(profile.peak_reserved), format_count(profile.params), format_count(profile.flops)]
        assert page.texts('#step-figures .value')[1:] == figures
        assert page.texts('#architecture h3')[0].startswith(mutation.label)
        marked = page.texts('#architecture .marked:not([aria-expanded=true]) > title')
        assert bool(marked) == (model.sample != earlier)
        if mutation.label.startswith(('op', 'hidden')):
            assert all(f'body.{mutation.label[-1]}' in title for title in marked)
        earlier = model.sample
    slider.send_keys(Keys.END, Keys.ARROW_LEFT, Keys.ARROW_LEFT, Keys.SPACE)
    page.until(lambda: page.texts('#step-player output') == [f'Step {len(best.history)} of {len(best.history)}'])
    assert page.texts('#step-player .play') == ['Play']

    # Every trial has a graph. A step without one is drawn from the choices that it uses.
    plain = copied.trials[7]
    page.type('#replay-trial', plain.id)
    assert [mutation.label for mutation in plain.history[-3:]] == ['depth', 'op0', 'hidden0']
    last_drawn = len(plain.history) - 2  # with a depth of 1 it is trial 1, and then its Linear becomes three layers
    verdict = f'Against step {last_drawn}: 3 operations changed (orange). '
    assert page.texts('#architecture .note')[0].startswith(verdict)
    (marked,) = page.texts('#architecture .marked:not([aria-expanded=true]) > title')
    assert marked.split('\n')[:3] == ['Sequential', 'body.0.op', '3 operations']
    assert page.trace('memory', 'reserved')
    slider.send_keys(Keys.ARROW_LEFT)
    assert f'exp.report(trials=[{plain.id}])' in page.find('#architecture').text
    page.run("document.getElementById('architecture-view').value = 'choices'")
    slider.send_keys(Keys.HOME)
    for model in replay(evolved.space, plain.history):
        slider.send_keys(Keys.ARROW_RIGHT)
        boxes = {title.partition('\n')[0] for title in page.texts('#architecture .box > title')[1:]}
        assert boxes == {f'{label} = {value}' for label, value in model.sample.items()}


def test_a_large_network_folds_by_module_and_figures_save(page, tmp_path):
    from PIL import Image

    with torch.device('meta'):
        network = pytest.importorskip('torchvision').models.resnet34()
    fields = {'profiler': MemoryProfiler(torch.empty(2, 3, 32, 32)), 'max_trial_number': 2}
    mutators = [Activation('layer3.4.relu')]
    experiment = runs.search(tmp_path, network, lambda _: current_trial().id, strategy.GridSearch(), mutators, **fields)
    page.open(experiment.report())
    assert [title.split('\n')[:2] for title in page.texts('#architecture .marked:not([aria-expanded]) > title')] == [
        ['Tanh', 'layer3.4.relu']
    ] * 2
    folded = len(page.texts('#architecture .box'))
    assert folded < 45
    page.find('#architecture [data-key="layer1.0#1"]').send_keys(Keys.ENTER)
    assert len(page.texts('#architecture .box')) == folded + 7
    assert page.run('return document.activeElement.ariaExpanded') == 'true'
    page.find('#architecture-view').send_keys('Every')
    assert len(page.texts('#architecture .box:not([aria-expanded])')) == 126

    saved = tmp_path / 'saved'
    page.browser.execute_cdp_cmd('Browser.setDownloadBehavior', {'behavior': 'allow', 'downloadPath': str(saved)})
    for figure, text in (('architecture', 'layer3.4.relu'), ('pareto', 'Pareto front')):
        for place, kind in enumerate(('svg', 'png'), start=1):
            page.find(f'#{figure} .save button:nth-child({place})').send_keys(Keys.ENTER)
            page.until((saved / f'ResNet-{figure}.{kind}').exists)
        assert text in ElementTree.parse(saved / f'ResNet-{figure}.svg').getroot().itertext()
        picture = Image.open(io.BytesIO((saved / f'ResNet-{figure}.png').read_bytes()))
        assert picture.width > 700 and len(picture.convert('L').getcolors()) > 50


def test_markup_stays_text_and_the_copied_code_fixes_the_model(page, tmp_path):
    def sometimes_fail(model_cls):
        report_intermediate_result(math.nan)
        if current_trial().id % 4 == 0:
            raise ValueError(MARKUP)
        return {'default': current_trial().id, MARKUP: math.inf}

    chooser = strategy.Random(seed=0, optimize_mode='minimize')
    fields = {'experiment_name': MARKUP, 'profiler': runs.profiler(), 'max_trial_number': 10}
    experiment = runs.search(tmp_path, runs.MarkedUp(), sometimes_fail, chooser, **fields)
    page.open(experiment.report())
    assert page.shown_ids()[:4] == [1, 2, 3, 5]
    page.run(
        "for (const id of arguments[0]) document.querySelector(`.trial [data-key='${id}']`).click()", [*range(1, 11)]
    )
    assert page.texts('h1') == [MARKUP] and page.texts('.traceback')[0] == experiment.trials[3].error
    assert any(MARKUP[-25:] in text for text in page.texts('#importance text'))
    assert page.run("return [window.injected, document.querySelectorAll('main img, main a').length]") == [None, 0]
    for trial_id, code in zip(page.shown_ids(), page.texts('.fixed-arch'), strict=True):
        assert repr(experiment.trials[trial_id - 1].sample) in code
        exec(code, {'MarkedUp': runs.MarkedUp})
    page.find('[data-key="copy 1"]').click()
    page.until(lambda: page.texts('[data-key="copy 1"]') == ['Copied'])
    page.find('#filter').send_keys(Keys.CONTROL, 'v')
    assert page.find('#filter').get_property('value').startswith('from retiarii_py import fixed_arch')


def test_an_empty_run_shows_its_space(page, tmp_path):
    page.open(runs.search(tmp_path, max_experiment_duration=1e-9).report())
    assert page.texts('#state') == ['This run has no trials. Reached max_experiment_duration.']
    assert page.texts('#space-table td')[:3] == ['width', 'value', '16, 64, 256']


def test_a_run_of_failures_leads_with_their_cause_also_in_a_notebook(page, tmp_path):
    experiment = runs.search(tmp_path, evaluate=lambda model_cls: 1 / 0, max_trial_number=3)
    (notebook := tmp_path / 'notebook.html').write_text('<meta charset="utf-8">' + experiment.report()._repr_html_())
    page.browser.get(notebook.as_uri())
    page.browser.switch_to.frame(0)
    page.until(lambda: page.run('return document.body?.dataset.drawnAt'))
    assert page.texts('nav button')[0] == 'Failures'
    assert page.texts('#causes summary') == ['3 failed ZeroDivisionError: division by zero']
    assert page.find('#causes pre').text == experiment.trials[0].error
    assert len(page.trace('by-trial', 'failed')) == 3


def test_plans_measurements_and_one_shot_epochs_are_shown(page, copied):
    best = best_trials(copied.trials, 'maximize')[0]
    plan = {'peak_reserved': 2**25, 'unplanned_peak_reserved': 2**26, 'extra_flops': 0.25, 'segments': [{}, {}]}
    best.details = {'checkpoint_plan': plan, 'measured': {'peak_allocated': 2**24, 'peak_reserved': 2**26, 'gpu': 'A1'}}
    epochs = [
        {'epoch': 1, 'sample': {'width': 16}, 'metric': 0.5, 'probabilities': {'width': [0.4, 0.3, 0.3]}},
        {'epoch': 2, 'sample': {'width': 64}, 'metric': math.nan, 'probabilities': {'width': [0.1, 0.8, 0.1]}},
    ]
    with Store.take(copied.directory) as store:
        store.put(best)
        store.attach('oneshot', {'method': 'DARTS', 'supernet': None, 'epochs': epochs})
    page.open(copied.report())
    assert page.trace('by-trial', 'checkpointed') == [(best.id, best.metric)]
    assert page.trace('measured', 'reserved') == [(best.cost.peak_reserved / 2**20, 64)]
    assert page.texts('#trial-table .badge.plan') == ['checkpointed']
    assert 'from 64.00 MiB reserved, for 25% more work' in page.texts('#memory .note')[0]
    assert page.trace('chances-over-time', '64') == [(1, 0.3), (2, 0.8)]
    assert '64 · 80%' in page.texts('#chances text')
    assert 'Metric by epoch' in page.find('#by-epoch').text
    page.find('#epoch-player input').send_keys(Keys.ARROW_LEFT)
    assert '16 · 40%' in page.texts('#chances text') and 'width=16' in page.texts('#supernet')[0]


def test_a_large_run_is_packed_and_a_zoom_brings_back_hidden_dots(page, tmp_path, monkeypatch):
    monkeypatch.setattr(document, '_PACK_ABOVE', 100_000)
    report = write_report(run := make_run(tmp_path / 'run', 2000, 8, 5))
    assert json.dumps('op7') not in report.read_text()
    page.open(report)
    with Store(run) as store:
        ranked = best_trials(store.trials(), 'maximize')
    assert page.texts('#shown') == ['1–25 of 2,000'] and page.shown_ids()[0] == ranked[0].id
    assert len(page.trace('by-trial', 'trial')) < len(ranked)
    page.run("Plotly.relayout(document.querySelector('#by-trial .canvas'), {'xaxis.range': [1000, 1020]})")
    zoomed = {trial.id for trial in ranked if 1000 <= trial.id <= 1020}
    page.until(lambda: zoomed <= {x for x, _ in page.trace('by-trial', 'trial')})
    assert page.run("return document.querySelector('#by-trial .canvas').layout.xaxis.range") == [1000, 1020]


def test_a_large_page_leaves_pictures_out_and_its_advice_brings_one_back(page, tmp_path, monkeypatch):
    monkeypatch.setattr(drawings, '_MOST_BYTES', 1)
    run = make_run(tmp_path / 'run', 30, 3, 0, unshared=True)
    with Store(run) as store:
        worst = best_trials(store.trials(), 'maximize')[-1].id
    page.open(write_report(run))
    page.type('#replay-trial', worst)
    advice = f'retiarii report DIRECTORY --trials {worst}'
    assert advice in page.find('#architecture').text and advice in page.find('#memory').text

    assert main(advice.replace('DIRECTORY', str(run)).split()[1:]) == 0
    page.open(run.joinpath('report.html'))
    page.type('#replay-trial', worst)
    assert 'kept for backward' in page.texts('#architecture .note')[0] and page.trace('memory', 'activations')


def test_a_run_of_the_first_release_keeps_its_pictures(page, tmp_path):
    page.open(write_report(shutil.copytree(STORED / 'DARTS', tmp_path / 'run')))
    assert 'Linear' in page.texts('#architecture text') and page.trace('memory', 'weights')
    assert page.texts('#architecture .note')[0].startswith('Against the step before')


def test_a_cell_in_nested_modules_is_laid_out_and_a_failure_leaves_no_old_picture(page, evolved, tmp_path):
    page.open(write_report(evolved.directory, tmp_path))
    parents = {2: 1, 3: 1, 4: 1, 5: 4, 6: 4, 7: 1, 8: 1, 10: 9, 11: 9, 12: 9}
    sources = {2: [0], 3: [0, 2], 5: [0], 6: [3], 7: [5, 2], 8: [7, 6], 10: [8], 11: [8], 12: [10, 11], 13: [12]}
    nodes = [{'v': f'n{box}', 'width': 190, 'height': 36} for box in range(14)]
    for box, parent in parents.items():
        nodes[box]['parent'] = f'n{parent}'
    edges = [{'v': f'n{source}', 'w': f'n{box}'} for box, each in sources.items() for source in each]
    placed = page.run('dagre.layout(arguments[0], arguments[1], {}, {}); return arguments[0]', nodes, edges)
    assert all(placed[source]['y'] < placed[box]['y'] for box, each in sources.items() for source in each)

    page.run("dagre.layout = () => { throw new Error('no room'); }")
    page.type('#replay-trial', 2)
    assert not page.find('#architecture .canvas').is_displayed()
    assert page.texts('#architecture .note') == ['This network could not be laid out. Error: no room']
    assert page.errors()


def test_one_cause_is_one_entry_whatever_the_unit_of_its_amount(page, tmp_path):
    with Store.create(tmp_path / 'run', {'name': 'run', 'created': 0, 'optimize_mode': 'maximize'}) as store:
        for number, amount in enumerate(['970 us', '1.20 ms'], start=1):
            store.put(Trial(number, 'rejected', {'x': number}, error=f'Its latency is {amount}, over the limit.'))
    page.open(write_report(tmp_path / 'run'))
    assert page.texts('#causes summary b') == ['2 rejected']
