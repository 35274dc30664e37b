"""Results of other runs, and the way out of a local optimum."""

import random

import numpy as np
import pytest

from retiarii_py import strategy
from retiarii_py.mutators import SearchSpace
from retiarii_py.strategy.surrogate.earlier import source_of
from retiarii_py.strategy.surrogate.encoding import Encoding
from retiarii_py.strategy.surrogate.escapes import is_far, swaps
from retiarii_py.strategy.surrogate.transfer import TransferProcess
from retiarii_py.trial import Trial
from tests.strategy.problems import LEARNERS, Flat, Tower, experiment, tower_metric, widths_metric, widths_space

BEST = widths_metric({f'w{index}': 128 for index in range(6)})


def source(space, metric, count=40):
    rng = random.Random(1)
    samples = [space.walk(lambda decision: decision.draw(rng)) for _ in range(count)]
    return [(sample, metric(sample)) for sample in samples]


def steered(searcher, space, metric, results, budget):
    """The samples that a search proposes after hearing of `results`."""
    searcher._begin(space, 0, {})
    searcher.steer(results, related=True)
    samples = []
    for id in range(1, budget + 1):
        asked = searcher.ask()
        samples.append(getattr(asked, 'sample', asked))
        searcher._proposed(samples[-1])
        searcher._ended(Trial(id, 'succeeded', samples[-1], metric=metric(samples[-1])))
    return samples


@pytest.mark.parametrize('name', LEARNERS)
def test_a_search_begins_with_the_best_of_its_source(name):
    space = SearchSpace(Tower())
    results = source(space, tower_metric)
    samples = steered(LEARNERS[name](), space, tower_metric, results, 14)
    assert tower_metric(samples[0]) == max(score for _, score in results)
    assert len({space.key(sample) for sample in samples}) == 14


def test_bayesian_goes_beyond_a_source_on_another_scale():
    results = source(widths_space(), lambda sample: 1000 * widths_metric(sample) - 5)
    samples = steered(strategy.Bayesian(), widths_space(), widths_metric, results, 9)
    assert max(map(widths_metric, samples)) >= BEST - 3 > max(widths_metric(sample) for sample, _ in results)


def test_a_guided_search_changes_few_labels_at_a_time():
    def metric(sample):
        return -sum(abs(np.log2(width / 32)) for width in sample.values())

    results = source(widths_space(), lambda sample: metric(sample) + np.log2(sample['w0']) * 2)
    samples = steered(strategy.Bayesian(), widths_space(), metric, results, 15)
    steps = [(max(samples[:index], key=metric), samples[index]) for index in range(3, 15)]
    assert np.mean([sum(best[label] != new[label] for label in new) for best, new in steps]) < 1.5
    assert max(map(metric, samples)) >= -1


def test_sources_that_disagree_leave_a_candidate_uncertain():
    def spread(signs):
        space = widths_space()
        encoding = Encoding(space, random.Random(0))
        runs = [
            source(space, lambda each, sign=sign: np.log2(each['w0']) * sign + np.log2(each['w1'])) for sign in signs
        ]
        model = TransferProcess(encoding, [source_of(results, encoding) for results in runs])
        model.fit(np.array([[2, code, 0, 0, 0, 0] for code in range(5)]), np.arange(5.0), 5)
        return model.predict(encoding.features(np.array([[4, 2, 0, 0, 0, 0]])))

    (agreed, narrow), (disputed, wide) = spread([1, 1]), spread([1, -1])
    assert agreed > disputed + 1
    assert wide > 1.2 * narrow


def test_bayesian_recovers_from_a_source_that_misleads():
    results = source(widths_space(), lambda sample: -widths_metric(sample))
    assert max(map(widths_metric, steered(strategy.Bayesian(), widths_space(), widths_metric, results, 25))) >= BEST - 2


@pytest.mark.parametrize('score', [lambda sample: random.Random(str(sample)).random(), lambda sample: 1.0])
def test_a_source_that_is_noise_or_flat_does_not_guide(score):
    searcher = strategy.Bayesian()
    steered(searcher, widths_space(), widths_metric, source(widths_space(), score), 5)
    assert searcher._model.guides() == []


@pytest.mark.parametrize('related', [False, True])
@pytest.mark.parametrize('name', ['Bayesian', 'RegularizedEvolution'])
def test_new_candidates_are_explored(name, related, make_config):
    def metric(sample):
        return sample['a'] + sample['b'] + sample['c']

    choices = {'a': range(4), 'b': range(4), 'c': range(4)}
    first = experiment(Flat(op=['x', 'y'], **choices), metric, strategy.Random(seed=0))
    first.run(make_config(max_trial_number=30))
    wider = experiment(Flat(op=['x', 'y', 'new'], **{**choices, 'a': range(-1, 4)}), metric, LEARNERS[name](seed=0))
    wider.learn_from(first.directory, related=related)
    wider.run(make_config(max_trial_number=8))
    assert any(trial.sample['op'] == 'new' for trial in wider.trials)
    assert any(trial.sample['a'] == -1 for trial in wider.trials)


def test_far_candidates_and_swaps():
    encoding = Encoding(SearchSpace(Flat(a=list('xyz'), b=list('xyz'), size=range(100))), random.Random(0))
    rows = np.array([[0, 1, 50], [1, 1, 55], [1, 1, 90], [1, 0, 50]])
    assert is_far(encoding, rows, rows[0]).tolist() == [False, False, True, True]
    assert swaps(encoding, rows[:1]).tolist() == [[1, 0, 50]]


def test_bayesian_leaves_a_local_optimum():
    def metric(sample):
        """A broad hill, and a higher and narrow one whose top has the same operations in other places."""
        broad, narrow = (sum(map(str.__eq__, sample.values(), top)) for top in ('abcdee', 'bacdee'))
        return 10 if narrow == 6 else broad

    space = SearchSpace(Flat(**{f'op{index}': list('abcde') for index in range(6)}))
    assert max(map(metric, steered(strategy.Bayesian(), space, metric, [], 90))) == 10
