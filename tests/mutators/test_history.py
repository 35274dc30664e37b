import json
import random

import pytest

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, Mutation, SampleError, Sampler, SpaceError, trace
from retiarii_py.mutators import ManyChooseManyMutator, SearchSpace, extract_mutation_from_pt_module, replay
from tests.space.spaces import Net, build, samples_of, shapes, space_of


class Last(Sampler):
    def choice(self, candidates, mutator, model, index):
        return candidates[-1]


class Seeded(Sampler):
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def choice(self, candidates, mutator, model, index):
        return self.rng.choice(candidates)


def applied(space, sampler):
    model, mutators = extract_mutation_from_pt_module(space)
    for mutator in mutators:
        model = mutator.bind_sampler(sampler).apply(model)
    return model


def test_each_mutator_adds_one_mutation_to_a_new_model():
    model, mutators = extract_mutation_from_pt_module(Net(3))
    assert all(isinstance(mutator, ManyChooseManyMutator) for mutator in mutators)
    assert [mutator.label for mutator in mutators] == ['width', 'depth', 'op0', 'op1', 'op2']
    assert mutators[0].dry_run(model)[0] == [[4, 8, 16]]
    child = mutators[0].bind_sampler(Last()).apply(model)
    assert (model.history, [(each.mutator.label, each.samples) for each in child.history]) == ([], [('width', [16])])
    assert (child.python_class, child.python_init_params) == (Net, {'classes': 3})


@pytest.mark.parametrize('seed', range(5))
def test_a_history_is_json_and_rebuilds_its_network(seed):
    model = applied(Net(), Seeded(seed))
    assert len(model.history) == 5 and len(model.sample) == 2 + model.sample['depth']
    history = [Mutation.from_json(each) for each in json.loads(json.dumps([m.to_json() for m in model.history]))]
    *_, last = replay(Net(), history)
    assert last.sample == model.sample
    assert shapes(last.build()) == shapes(build(Net, model.sample))


def test_replay_leaves_undecided_choices_at_their_first_candidate():
    _, model = SearchSpace(Net()).mutate({'width': 8, 'depth': 2, 'op0': 'skip', 'op1': 'skip'})
    assert [step.sample for step in replay(Net(), model.history)] == [
        {'width': 8, 'depth': 1, 'op0': 'conv'},
        {'width': 8, 'depth': 2, 'op0': 'conv', 'op1': 'conv'},
        {'width': 8, 'depth': 2, 'op0': 'skip', 'op1': 'conv'},
        {'width': 8, 'depth': 2, 'op0': 'skip', 'op1': 'skip'},
    ]


def test_replay_refuses_the_history_of_another_space():
    other = applied(space_of(lambda: nn.Linear(1, nn.ValueChoice([5], label='width')))(), Last())
    with pytest.raises(SampleError, match="5 is not a candidate of 'width'"):
        list(replay(Net(), other.history))


def test_inputs_take_one_draw_each():
    two = applied(space_of(lambda: nn.InputChoice(3, 2, label='in'))(), Last())
    subset = applied(space_of(lambda: nn.InputChoice(3, None, label='in'))(), Last())
    assert (two.history[0].samples, subset.history[0].samples) == ([2, 2], [0, 1, 2])


def test_an_evaluator_s_choices_are_numbered_within_it():
    @trace
    class Schedule:
        def __init__(self, steps):
            self.steps = steps

    def evaluator():
        options = {'rates': [nn.ValueChoice([1, 2]) * 10]}
        return FunctionalEvaluator(lambda cls, **_: 0, options=options, schedule=Schedule(nn.ValueChoice([3, 4])))

    Space = space_of(nn.ReLU)
    assert samples_of(Space, evaluator()) == samples_of(Space, evaluator())
    chosen = SearchSpace(Space(), evaluator()).evaluator_for({'evaluator_1': 2, 'evaluator_2': 4}).trace_kwargs
    assert (chosen['options'], chosen['schedule'].steps) == ({'rates': [20]}, 4)


def test_a_choice_that_no_trial_could_fill_in_is_refused():
    lr = nn.ValueChoice([1, 2], label='lr')
    with pytest.raises(SpaceError, match="'lr'.*no trial could fill in"):
        SearchSpace(Net(), FunctionalEvaluator(lambda model_cls: lr))


def test_the_history_of_a_sample_keeps_the_order_of_counted_inputs_only():
    def make():
        return nn.ModuleList([nn.InputChoice(3, 2, label='pair'), nn.InputChoice(3, None, label='any')])

    _, model = SearchSpace(space_of(make)()).mutate({'pair': [2, 0], 'any': [2, 0, 2], 'unused': 1})
    assert [(each.label, each.samples) for each in model.history] == [('pair', [2, 0]), ('any', [0, 2])]
