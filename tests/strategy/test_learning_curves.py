import math

import pytest

from retiarii_py.strategy.surrogate.extrapolation import USUAL_LAW, Law, likeliest_law
from retiarii_py.strategy.surrogate.learning_curves import LearningCurves

RUNGS = [1, 2, 4, 8, 16, 32]


def approach(end, pace, steps=range(1, 33)):
    return [end * (1 - math.exp(-step / pace)) for step in steps]


def curves_of(scores, max_steps=32):
    curves = LearningCurves(max_steps)
    for trial_id, each in enumerate(scores):
        curves.add(trial_id, each)
    return curves


def test_each_law_foretells_its_own_kind_of_curve():
    power_law = [1 - step**-0.8 for step in RUNGS]
    assert Law(power=0, trust=1).forecast(power_law[:3], RUNGS, 32) == pytest.approx(power_law[-1], abs=0.01)
    exponential = approach(0.9, 8, RUNGS)
    assert Law(power=1, trust=1).forecast(exponential[:3], RUNGS, 32) == pytest.approx(exponential[-1], abs=0.01)


@pytest.mark.parametrize('levels', [[0.3], [0.1, 0.3], [0.1, 0.4, 0.3], [-math.inf, 0.1, 0.3]])
def test_without_a_rising_trend_the_forecast_is_the_level(levels):
    assert USUAL_LAW.forecast(levels, RUNGS, 32) == 0.3


def test_the_law_is_learned_from_the_longer_curves():
    assert likeliest_law([approach(1, 5, RUNGS)], RUNGS) == USUAL_LAW
    assert likeliest_law([approach(1, pace, RUNGS) for pace in range(3, 10)], RUNGS) == Law(power=1, trust=1)


def test_a_slow_starter_promises_more_than_a_curve_that_has_levelled_off():
    flat, slow = approach(0.6, 1)[:8], approach(0.9, 8)[:8]
    curves = curves_of([flat, slow])
    assert slow[-1] < flat[-1] and curves.promise(1) > curves.promise(0)
    assert curves.is_dark_horse(1) and not curves.is_dark_horse(0)


@pytest.mark.parametrize(('warm_up', 'steps'), [(0, 1), (2, 4)])
def test_trials_are_not_judged_while_their_order_is_reversed(warm_up, steps):
    curves = curves_of([[-quality] * warm_up + [quality] * (4 - warm_up) for quality in range(8)])
    assert curves.rungs[curves.first_telling_rung()] == steps


@pytest.mark.parametrize(('paces', 'laggards_win'), [((1, 3, 6), True), ((6, 3, 1), False), ((1, 6), False)])
def test_whole_curves_show_whether_laggards_win(paces, laggards_win):
    whole = [approach(0.6 + 0.1 * place, pace) for place, pace in enumerate(paces)]
    curves = curves_of([*whole, approach(1, 1)[:16], [0.9] * 4 + [-math.inf] * 28])
    assert curves.starts_mislead == laggards_win
    assert list(curves.ends) == list(range(len(paces)))


@pytest.mark.parametrize(('overfitting', 'starts_mislead'), [(1, False), (2, True)])
def test_starts_mislead_if_most_whole_curves_overfit(overfitting, starts_mislead):
    turning = [[level - step / 200 for step, level in enumerate(approach(end, 2))] for end in (0.7, 0.8)]
    steady = [approach(end, 2) for end in (0.5, 0.4)]
    assert curves_of(turning[:overfitting] + steady[: 3 - overfitting]).starts_mislead == starts_mislead


def test_a_copy_of_a_curve_promises_nothing():
    curves = curves_of([[0.1, 0.2], [0.5, 0.6], [0.5, 0.6]])
    assert curves.promise(2) == 0 < curves.promise(0) < curves.promise(1)


def test_long_curves_share_out_the_places_that_they_earned():
    standings = curves_of([[0.1], [0.3, 0.9], [0.4, 0.5], [0.2]]).standings()
    assert sorted(standings, key=standings.get) == [0, 3, 2, 1]
