import math
import random
from dataclasses import replace

import pytest

from retiarii_py.checkpoint.planning.rotor import Rotor, Stage, unplanned_peak


def random_chain(rng, length):
    stages = []
    for _ in range(length):
        cost, output, kept = rng.randint(0, 20), rng.randint(1, 9), rng.randint(0, 12)
        bare = output + rng.randint(0, 4)
        stages.append(
            Stage(
                cost=cost,
                skipped=rng.randint(0, cost),
                output=output,
                kept=kept,
                keeps_input=rng.random() < 0.7,
                keeps_output=rng.random() < 0.4,
                forward_peak=bare + kept,
                bare_peak=bare,
                backward_peak=rng.randint(0, 6),
                gradient=rng.choice([0, output, 2 * output]),
                parameter_gradients=rng.randint(0, 2),
                joined=rng.random() < 0.9,
                recomputable=rng.random() < 0.95,
            )
        )
    return [*stages[:-1], replace(stages[-1], gradient=0)]


def schedules(stages, start, stop):
    if stop - start == 1:
        yield ()
        return
    yield from schedules(stages, start + 1, stop)
    for cut in range(start + 1, stop):
        if all(s.recomputable for s in stages[start:cut]) and all(s.joined for s in stages[start + 1 : cut]):
            for inner in schedules(stages, start, cut):
                for rest in schedules(stages, cut, stop):
                    yield ((start, cut), *inner, *rest)


def simulate(stages, schedule):
    """Plays a schedule one operation at a time, counting references to each tensor. Gives the peak and the cost."""
    holders, peak, cost, gradients = {}, 0, 0, 0
    size = {('x', i + 1): s.output for i, s in enumerate(stages)} | {('x', 0): 0}
    size |= {('kept', i): s.kept for i, s in enumerate(stages)}

    def touch(current, extra):
        nonlocal peak
        live = {tensor for held in holders.values() for tensor in held} | current
        peak = max(peak, sum(size[tensor] for tensor in live) + gradients + extra)

    def differentiate(start, stop, segments):
        nonlocal cost, gradients
        items, at = [], start
        while at < stop:
            end = max((b for a, b in segments if a == at), default=None)
            items.append((at, end))
            if end:
                holders[at, end] = {('x', at)}
                for i in range(at, end):
                    touch({('x', i)}, stages[i].bare_peak)
            else:
                stage = stages[at]
                touch({('x', at)}, stage.forward_peak)
                ends = [('x', at)] * stage.keeps_input + [('x', at + 1)] * stage.keeps_output
                holders[at, end] = {('kept', at), *ends}
            at = end or at + 1
        for at, end in reversed(items):
            if end:
                cost += sum(stage.cost for stage in stages[at:end]) - stages[end - 1].skipped
                differentiate(at, end, [(a, b) for a, b in segments if at <= a and b <= end and (a, b) != (at, end)])
            else:
                touch(set(), stages[at].backward_peak)
                gradients += stages[at].parameter_gradients - stages[at].gradient
                gradients += stages[at - 1].gradient if at else 0
            del holders[at, end]

    differentiate(0, len(stages), schedule)
    return peak, cost


@pytest.mark.parametrize('seed', range(60))
def test_matches_exhaustive_search_at_every_budget(seed):
    stages = random_chain(random.Random(seed), 2 + seed % 6)
    outcomes = [simulate(stages, schedule) for schedule in schedules(stages, 0, len(stages))]
    rotor = Rotor(stages)

    assert unplanned_peak(stages) == simulate(stages, ())[0]
    for budget in range(unplanned_peak(stages) + 1):
        best = min((cost for peak, cost in outcomes if peak <= budget), default=math.inf)
        assert min((option.cost for option in rotor.options if option.budget <= budget), default=math.inf) == best
    for option in rotor.options:
        assert simulate(stages, rotor.schedule(option)) == (option.budget, option.cost)


def test_nesting_reaches_a_peak_that_does_not_grow_with_length():
    stage = Stage(cost=1, output=10, keeps_input=True, forward_peak=10, bare_peak=10, backward_peak=10, gradient=10)
    short, long = (Rotor([stage] * length + [Stage()]) for length in (10, 40))

    assert short.options[-1].budget == long.options[-1].budget
    assert long.options[-1].cost > 40


def test_rounding_does_not_add_up_over_a_long_chain():
    stages = [Stage(cost=1, output=8000, kept=18000, keeps_input=True, forward_peak=26000, bare_peak=16000)] * 100

    assert Rotor(stages).options[0].budget == pytest.approx(unplanned_peak(stages), rel=0.005)


def test_an_output_read_by_later_stages_stays_in_the_budget():
    stage = Stage(cost=1, output=1, kept=10, keeps_input=True, forward_peak=11, bare_peak=1)
    plain = [stage] * 4 + [Stage()]
    with_skip = [replace(stage, carried=((7, 3),)), *plain[1:]]

    assert Rotor(with_skip).options[-1].budget == Rotor(plain).options[-1].budget + 7
