import math

import pytest

from retiarii_py import report_intermediate_result, strategy
from retiarii_py.strategy import MedianStop, SuccessiveHalving
from tests.strategy.problems import Flat, experiment


def lengths(rule, curves):
    """How many results each trial gets to report."""
    return [
        next((step + 1 for step, score in enumerate(curve) if rule.should_stop(id, step, score)), len(curve))
        for id, curve in enumerate(curves)
    ]


def test_median_stop_waits_for_enough_trials_and_spares_a_tie():
    assert lengths(MedianStop(startup_trials=3), [[x] * 3 for x in (5, 3, 1, 2.9, 3, 4)]) == [3, 3, 3, 1, 3, 3]


def test_median_stop_judges_the_best_so_far_after_the_warmup():
    curves = [[5, 5, 5, 5], [0, 0, 9, 0], [0, 0, 0, 9]]
    assert lengths(MedianStop(startup_trials=1, warmup_steps=2), curves) == [4, 4, 3]


def test_median_stop_forgets_the_first_attempt_of_a_trial_that_starts_again():
    rule = MedianStop(startup_trials=1)
    assert [rule.should_stop(id, 0, score) for id, score in ((1, 5), (2, 9), (2, 0))] == [False, False, True]


def test_successive_halving_stops_only_at_rungs():
    curves = [[9] * 10, [1] * 10, [9, 9, 1, 9, 9, 9, 9, 9, 9, 9], [9, 9, 0, 0, 9, 9, 9, 0, 9, 9], [10] * 10]
    assert lengths(SuccessiveHalving(min_steps=2, reduction_factor=2), curves) == [10, 2, 10, 4, 10]


@pytest.mark.parametrize('rule', [MedianStop(warmup_steps=1), SuccessiveHalving(min_steps=2)])
def test_nan_stops_a_trial_and_is_no_standard_for_others(rule):
    assert lengths(rule, [[math.nan] * 3] * 6 + [[0] * 3]) == [2] * 6 + [3]


@pytest.mark.parametrize('rule', [MedianStop(startup_trials=2), SuccessiveHalving()])
@pytest.mark.parametrize(('mode', 'sign'), [('maximize', 1), ('minimize', -1)])
def test_rules_follow_the_direction_and_survive_a_resume(make_config, rule, mode, sign):
    def metric(sample):
        for epoch in range(4):
            report_intermediate_result(sign * (sample['quality'] + epoch))
        return sign * (sample['quality'] + 4)

    def make():
        return experiment(Flat(quality=[5, 6, 1, 9]), metric, strategy.GridSearch(optimize_mode=mode))

    first, exp = make(), make()
    first.run(make_config(max_trial_number=2, early_stopping=rule, log_level='error'))
    exp.resume(first.directory, make_config(max_trial_number=4, early_stopping=rule, log_level='error'))
    assert [trial.status for trial in exp.trials] == ['succeeded', 'succeeded', 'pruned', 'succeeded']
    assert exp.trials[2].intermediate_metrics == [sign] == [exp.trials[2].metric]
