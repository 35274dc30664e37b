"""What the page says is true: of changes to a network, of failures, of filters, and of a run that has not ended."""

import builtins
import math
from xml.etree import ElementTree

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, current_trial, model_wrapper, strategy
from retiarii_py._util.frames import describe_error
from retiarii_py.cli import main
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.report import serving, write_report
from retiarii_py.store.store import Store
from retiarii_py.trial import Cost, Trial, best_trials, cause
from tests.report import runs
from tests.report.test_drawings import Activation

Keys = pytest.importorskip('selenium.webdriver').Keys


def in_order(*samples):
    """A strategy in which each trial is the child of the one before."""
    chooser = runs.Family()
    chooser.CHANGES = [(number or None, sample) for number, sample in enumerate(samples)]
    return chooser


def by_id(model_cls):
    return current_trial().id


def boxes(page, selector):
    return [title.split('\n')[:2] for title in page.texts(f'{selector} > title')]


@model_wrapper
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        heads = nn.ValueChoice([2, 4], label='heads')
        hidden = nn.ValueChoice([16, 64], label='hidden')
        self.first = nn.TransformerEncoderLayer(8, heads, hidden, batch_first=True)
        self.rest = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)

    def forward(self, x):
        return self.rest(self.first(x))


def test_a_transformer_layer_shows_what_changed_in_it(page, tmp_path):
    chooser = in_order({}, {'heads': 4}, {'hidden': 64})
    profiler = MemoryProfiler(torch.empty(2, 5, 8))
    page.open(runs.search(tmp_path, Encoder(), by_id, chooser, profiler=profiler).report())
    assert [path for _, path in boxes(page, '#architecture .marked')] == ['first.linear1', 'first.linear2']
    page.find('#step-player input').send_keys(Keys.ARROW_LEFT)
    assert 'first.self_attn · num_heads=4' in page.texts('#architecture .marked text')
    assert '3 operations changed' in page.texts('#architecture .note')[0]
    assert boxes(page, '#architecture .marked') == [['MultiheadAttention', 'first.self_attn']]
    page.find('#architecture .marked').send_keys(Keys.ENTER)
    assert 'attention' in page.texts('#architecture .marked text')
    page.type('#compare-second', 2)
    assert '2 operations changed' in page.texts('#first-network .note')[0]
    page.find('#architecture [data-key="rest.layers#1"]').send_keys(Keys.ENTER)
    assert '3 × TransformerEncoderLayer' in page.texts('#architecture text')


@model_wrapper
class Skipping(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.body = nn.Repeat(lambda index: Residual(), (1, 3), label='depth')
        self.act = nn.LayerChoice([nn.ReLU(), nn.Identity(), nn.Tanh()], label='act')
        self.pool = nn.AvgPool1d(1)
        self.skip = nn.InputChoice(2, label='skip')
        self.same = nn.Identity()
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        y = self.act(self.body(x))
        return self.head(self.same(self.pool(y + self.skip([y, x]))))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.layer(x)


@pytest.fixture(scope='module')
def skipping(tmp_path_factory, unhurried):
    chooser = in_order({'depth': 3}, {'depth': 2}, {'skip': 1}, {'act': 2})
    return runs.search(tmp_path_factory.mktemp('skipping'), Skipping(5), by_id, chooser, profiler=runs.profiler())


def test_removed_blocks_and_new_links_are_marked_and_nothing_else(page, skipping, capsys):
    page.open(skipping.report())
    assert page.texts('#architecture h3') == ['act: ReLU → Tanh']
    assert boxes(page, '#architecture .marked') == [['Tanh', 'act']] and not page.texts('#architecture .removed')
    assert main(['replay', str(skipping.directory)]) == 0 and 'act: ReLU -> Tanh' in capsys.readouterr().out

    page.type('#compare-first', 2)
    page.type('#compare-second', 3)
    assert page.texts('#compare .marked') == [] and len(page.texts('#second-network .new-link')) == 1
    page.type('#replay-trial', 2)
    assert [path for _, path in boxes(page, '#architecture .removed')] == ['body.2.layer', 'body.2']
    assert page.texts('#architecture .marked') == []
    assert '2 operations removed (dashed)' in page.texts('#architecture .note')[0]

    kept = {title.split('\n')[1]: title for title in page.texts('#architecture .box > title')}
    assert 'same' not in kept and '16.00 KiB kept' in kept['pool']
    page.type('#replay-trial', 99)
    assert page.texts('#replay-trial-problem') == ['This run has no trial 99. Its trials are 1 to 4.']


def test_the_copied_code_builds_the_network(page, skipping, tmp_path):
    def pasted(experiment, **scope):
        page.open(experiment.report())
        page.find('.trial button').click()
        exec(page.texts('.fixed-arch')[0], scope)
        return scope['model']

    model = pasted(skipping, Skipping=Skipping)
    assert (type(model.act), len(model.body), model.head.out_features) == (torch.nn.Tanh, 2, 5)

    base = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    mutated = runs.search(tmp_path, base, by_id, strategy.GridSearch(), [Activation('1')])
    never_run = RetiariiExperiment(base, FunctionalEvaluator(by_id), [Activation('1')])
    assert isinstance(pasted(mutated, exp=never_run)[1], torch.nn.Tanh)


@model_wrapper
class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        teachers = [f'sentence-transformers/all-MiniLM-L{depth}-v2' for depth in (6, 12)]
        self.teacher = nn.ValueChoice(teachers, label='teacher')
        self.optimizer = nn.ValueChoice([torch.optim.Adam, torch.optim.SGD], label='optimizer')
        self.act = nn.ValueChoice([torch.tanh, lambda x: x.relu(), lambda x: x.abs()], label='act')
        self.clip = nn.ValueChoice([1.0, math.inf], label='clip')
        self.token = nn.ValueChoice([0, -1], label='token')
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.act(self.layer(x)[:, self.token])


def test_the_replay_command_names_classes_and_functions(tmp_path, capsys):
    searched = runs.search(tmp_path, Pooled(), by_id, in_order({}, {'optimizer': torch.optim.SGD}))
    capsys.readouterr()
    assert main(['replay', str(searched.directory), '2']) == 0
    output = capsys.readouterr().out
    assert 'optimizer: Adam -> SGD' in output and 'optimizer=SGD, act=tanh' in output


def test_objects_long_names_and_large_numbers_read_as_they_are(page, tmp_path):
    def evaluate(model_cls):
        return {'default': by_id(model_cls) - 1234567, 'flops': 0.32}

    others = {'teacher': 'sentence-transformers/all-MiniLM-L12-v2', 'optimizer': torch.optim.SGD, 'clip': math.inf}
    page.open(runs.search(tmp_path, Pooled(), evaluate, in_order({}, others)).report())
    assert page.texts('.trial .number')[:2] == ['-1234565', '0.32']
    assert 'optimizer=SGD, act=tanh, clip=inf' in page.texts('.trial .wide')[0]
    assert 'of tanh, <lambda>, <lambda> #2' in page.texts('#architecture text')
    assert page.texts('#by-option .xtick text') == ['…/all-MiniLM-L6-v2n = 1', '…all-MiniLM-L12-v2n = 1']
    page.type('#filter', 'optimizer=SGD clip>2')
    assert page.shown_ids() == [2]
    page.find('.trial button').click()
    exec(page.texts('.fixed-arch')[0], scope := {'Pooled': Pooled})
    assert (scope['model'].optimizer, scope['model'].clip) == (torch.optim.SGD, math.inf)

    page.browser.execute_cdp_cmd('Browser.setDownloadBehavior', {'behavior': 'allow', 'downloadPath': str(tmp_path)})
    page.find('#by-option .save button').send_keys(Keys.ENTER)
    page.until((file := tmp_path / 'Pooled-by-option.svg').exists)
    assert 'does not start at zero' in file.read_text('utf-8')


def test_a_choice_of_a_slice_is_not_said_to_change_nothing(page, tmp_path):
    profiler = MemoryProfiler(torch.empty(2, 5, 8))
    page.open(runs.search(tmp_path, Pooled(), by_id, in_order({}, {'token': -1}), profiler=profiler).report())
    assert 'the same operations, but slices' in page.texts('#architecture .note')[0]
    page.find('#step-player input').send_keys(Keys.ARROW_LEFT)
    assert 'the same operations.' in page.texts('#architecture .note')[0]


def test_saved_figures_have_a_title_a_key_and_their_notes(page, skipping, tmp_path):
    page.open(skipping.report())
    page.browser.execute_cdp_cmd('Browser.setDownloadBehavior', {'behavior': 'allow', 'downloadPath': str(tmp_path)})
    for figure, phrases in {
        'pareto': ['Metric against Memory', 'Pareto front', 'The vertical axis does not start at zero.'],
        'architecture': ['act: ReLU → Tanh', '1 operation changed (orange)'],
    }.items():
        page.find(f'#{figure} .save button').send_keys(Keys.ENTER)
        page.until((file := tmp_path / f'Skipping-{figure}.svg').exists)
        text = ' '.join(ElementTree.parse(file).getroot().itertext())
        assert all(phrase in text for phrase in phrases) and 'Click' not in text


@model_wrapper
class Shared(nn.Module):
    """Its wider candidates learn faster, and have more than 100 parameters."""

    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([64, 4], label='width')
        self.first = nn.Linear(8, width)
        self.act = nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act')
        self.last = nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.act(self.first(x)))


@pytest.mark.parametrize(
    ('method', 'reason'),
    [
        (lambda: strategy.DARTS(seed=0, arc_learning_rate=0.1), 'the favourite is over the limits'),
        (lambda: strategy.RandomOneShot(seed=0, num_candidates=2), 'a search of the trained supernet picked it'),
    ],
    ids=['DARTS', 'RandomOneShot'],
)
def test_settling_ends_on_the_export(page, make_config, method, reason):
    pl = pytest.importorskip('retiarii_py.evaluator.lightning')
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    data = pl.DataLoader(torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=64)
    evaluator = pl.Classification(learning_rate=0.02, train_dataloaders=data, val_dataloaders=data, max_epochs=2)
    experiment = RetiariiExperiment(Shared(), evaluator, strategy=method())
    experiment.run(make_config(params_limit=100))
    best = best_trials(experiment.trials, 'maximize')[0]
    page.open(experiment.report())
    (text,) = page.texts('#supernet')
    assert 'its favourite is width=64' in text and experiment.export_top_models()[0]['width'] == 4
    assert f'The export is trial {best.id}, with a metric of {page.texts("#summary .value")[0]}. It has width=4' in text
    assert f'instead, since {reason}' in text
    assert page.trace('by-epoch', f'the export (trial {best.id})') == [(2, best.metric)]
    assert any(label.startswith(('ReLU · ', 'Tanh · ')) for label in page.texts('#chances text'))


def test_the_cause_of_a_failure_is_its_type_and_first_line(page, tmp_path):
    def fail(model_cls):
        raise ValueError(f'Expected finite logits, but found:\n{torch.full((2, 4), torch.nan)}')

    page.open(runs.search(tmp_path, evaluate=fail, max_trial_number=2).report())
    assert page.texts('#causes summary') == ['2 failed ValueError: Expected finite logits, but found:']


def test_the_cause_of_an_error_without_frames_is_its_first_line():
    error = describe_error(ValueError('Too wide:\n[1, 2]'))
    assert cause(Trial(1, 'failed', {}, error=error)) == 'ValueError: Too wide:'


@pytest.mark.parametrize('message', ['\nIt failed.\nMore.', 'It failed.\n  File "script.py", line 1\ndef forward(x):'])
def test_the_cause_of_a_message_that_begins_late_or_quotes_frames(message):
    with pytest.raises(RuntimeError) as raised:
        raise RuntimeError(message)
    assert cause(Trial(1, 'failed', {}, error=describe_error(raised.value))) == 'RuntimeError: It failed.'


@pytest.mark.skipif(not hasattr(builtins, 'ExceptionGroup'), reason='Python 3.10 has no exception groups')
def test_the_cause_of_an_exception_group_is_the_group():
    with pytest.raises(builtins.ExceptionGroup) as raised:
        raise builtins.ExceptionGroup('two loaders', [OSError('a'), OSError('b')])
    error = describe_error(raised.value)
    assert cause(Trial(1, 'failed', {}, error=error)) == 'ExceptionGroup: two loaders (2 sub-exceptions)'


def test_filters_compare_choices_columns_and_statuses_or_say_why_not(page, tmp_path):
    facts = {'name': 'run', 'created': 0, 'optimize_mode': 'maximize', 'ending': 'Done.'}
    rows = [
        ('succeeded', 0.6, {'width': 8, 'op0': 'conv3', 'lr': 0.01, 'p': 0.0, 'size': (1, 2), 'P': 4}),
        ('succeeded', 0.8, {'width': 32, 'op0': 'conv3x', 'lr': 0.001, 'p': 0.5, 'size': (3, 3)}),
        ('pruned', 0.9, {'width': 128, 'op0': 'pool', 'lr': 0.01, 'p': 0.25}),
    ]
    with Store.create(tmp_path / 'run', facts) as store:
        for number, (status, metric, sample) in enumerate(rows, start=1):
            metrics = {'default': metric, 'val_acc': metric} if status == 'succeeded' else {}
            cost = Cost(0, peak_reserved=number * 2**30, params=number * 10**9, flops=0, step_time=number * 100.1e-6)
            times = {'started': 1, 'finished': 1 + 200 * number}
            store.put(Trial(number, status, sample, metric=metric, metrics=metrics, cost=cost, **times))
    page.open(write_report(tmp_path / 'run'))
    assert page.shown_ids() == [2, 1, 3]  # the pruned trial is not above the best

    def filtered(query):
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        page.run(script, page.find('#filter'), query)
        return sorted(page.shown_ids()), page.texts('#filter-problem')[0]

    for query, ids in {
        'width>16': [2, 3],
        'val_acc>0.7': [2],
        'val_acc >= 60%': [1, 2],
        'status=succeeded': [1, 2],
        'status!=succeeded': [3],
        'op0!=conv3': [2, 3],
        'lr=1e-2': [1, 3],
        'p=0': [1],
        'size=(1, 2), width=8': [1],
        'width=7': [],
        'P=4': [1],
        'WIDTH>16 and lr=0.01': [3],
        'params<2.5B': [1, 2],
        'memory<=2GiB': [1, 2],
        'step_time=200us': [2],
        'time>5m': [2, 3],
    }.items():
        assert filtered(query) == (ids, ''), query
    for query in ('wdth>16', 'op0>3', 'op0=conv9', 'status=good', 'metric>high', 'width>', 'memory<20ms'):
        ids, problem = filtered(query)
        assert not ids and problem.startswith(f'“{query}” is not understood'), query
    assert filtered('width=8 or width=32') == ([], '“or” is not understood: all terms must match.')


def test_no_trial_is_shown_as_running_in_a_file(page, copied):
    with Store.take(copied.directory) as store:
        store.set('ending', None)
        store.put(Trial(11, 'running', copied.trials[0].sample))
        store.commit()
        page.open(write_report(copied.directory))
    assert page.texts('#state')[0].startswith('Written on ') and 'running' not in page.find('main').text
    page.open(write_report(copied.directory))  # now the search has been killed
    assert '1\xa0unfinished' in page.texts('#summary')[0] and 'running' not in page.find('main').text
    assert 'stopped before its end' in page.texts('#state')[0]


def test_new_trials_leave_a_reader_where_they_are(page, copied):
    sample = copied.trials[0].sample
    traceback = 'Traceback (most recent call last):\n' + '  File "train.py", line 1\n' * 200 + 'ValueError: no'
    position = """
        const box = document.querySelector('.traceback');
        return [box.scrollTop, Math.round(box.getBoundingClientRect().top / 4), String(getSelection()),
                document.activeElement === box, document.querySelector('#causes pre').scrollTop];
    """
    with Store.take(copied.directory) as store, serving(copied.directory, 0) as url:
        store.set('ending', None)
        store.put(Trial(11, 'failed', sample, error=traceback))
        store.commit()
        page.open(url)
        page.find('#causes summary').click()
        page.find('.trial [data-key="11"]').click()
        page.run("""
            const box = document.querySelector('.traceback');
            box.focus();
            box.scrollIntoView({ block: 'center' });
            box.scrollTop = document.querySelector('#causes pre').scrollTop = 300;
            getSelection().setBaseAndExtent(box.firstChild, 0, box.firstChild, 9);
        """)
        before = page.run(position)
        for number in range(12, 42):
            store.put(Trial(number, 'succeeded', sample, metric=number))
        store.put(Trial(42, 'failed', sample, error=traceback))
        store.commit()
        page.until(lambda: page.texts('#shown') == ['26–42 of 42'] and '42' in page.texts('#tree')[0])
        after = page.run(position)
        assert after.pop(1) == pytest.approx(before.pop(1), abs=1)
        assert after == before == [300, 'Traceback', True, 300]
        page.browser.get('about:blank')


def test_a_page_hears_that_the_search_was_interrupted(page, copied):
    with Store.take(copied.directory) as store, pytest.raises(KeyboardInterrupt), serving(copied.directory, 0) as url:
        store.set('ending', None)
        store.commit()
        page.open(url)
        drawn = page.run("return performance.getEntriesByType('resource').length")
        page.until(lambda: page.run("return performance.getEntriesByType('resource').length") > drawn)
        raise KeyboardInterrupt
    page.until(lambda: 'running' not in page.texts('#state')[0])
    assert 'stopped before its end' in page.texts('#state')[0]
    page.browser.get('about:blank')
    assert all('ERR_CONNECTION' in error for error in page.errors())


def test_labels_do_not_overlap_on_a_phone(page, evolved, tmp_path, request):
    metrics = {'width': 390, 'height': 800, 'deviceScaleFactor': 1, 'mobile': True}
    page.browser.execute_cdp_cmd('Emulation.setDeviceMetricsOverride', metrics)
    request.addfinalizer(lambda: page.browser.execute_cdp_cmd('Emulation.clearDeviceMetricsOverride', {}))
    page.open(write_report(evolved.directory, tmp_path))
    overlaps = """
        const selector = '.xtick text, .ytick text, .annotation-text, .legendtext, .g-xtitle text, .g-ytitle text';
        return [...document.querySelectorAll('figure:not([hidden])')].flatMap((figure) => {
          const labels = [...figure.querySelectorAll(selector)]
            .map((each) => [each.textContent, each.getBoundingClientRect()]);
          const meet = (a, b) =>
            a.left + 1 < b.right && b.left + 1 < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
          return labels.flatMap(([text, box], at) =>
            labels.slice(0, at).filter(([, other]) => meet(box, other)).map(([other]) => [figure.id, text, other]));
        });
    """
    assert page.run(overlaps) == []
    assert '7' in page.texts('#tree .textpoint text')
    assert page.run('return document.documentElement.scrollWidth') == 390
    titles = "[...document.querySelectorAll('figcaption h3')]"
    assert page.run(f'return {titles}.filter((each) => each.scrollWidth > each.clientWidth).length') == 0

    with Store.create(tmp_path / 'deep', {'name': 'deep', 'created': 0, 'optimize_mode': 'maximize'}) as store:
        for number in range(1, 20):
            store.put(Trial(number, 'succeeded', {'x': number}, parent_id=number - 1 or None, metric=number))
    page.open(write_report(tmp_path / 'deep'))
    assert page.texts('#tree .textpoint text') == ['space']  # numbered dots would cover each other
