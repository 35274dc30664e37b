from datetime import timedelta

import pytest

from retiarii_py import RetiariiExeConfig
from retiarii_py.units import parse_bytes, parse_count, parse_duration
from tests.experiment.parts import search


@pytest.mark.parametrize(
    ('name', 'meant'),
    [
        ('max_trial_numer', "'max_trial_number'"),
        ('concurrency', "'trial_concurrency'"),
        ('gpu_indices', 'config.training_service.gpu_indices'),
    ],
)
def test_a_misspelt_field_gets_the_nearest_name(name, meant):
    with pytest.raises(AttributeError, match=f'Did you mean {meant}'):
        setattr(RetiariiExeConfig('local'), name, 1)


@pytest.mark.parametrize(
    ('name', 'value', 'message'),
    [
        ('execution_engine', 'pyy', "Did you mean 'py'"),
        ('execution_engine', 'cgo', "Use 'py'"),
        ('over_memory', 'checkpointing', "Did you mean 'checkpoint'"),
        ('trial_concurrency', 0, 'from 1'),
        ('trial_concurrency', True, 'from 1'),
        ('max_trial_number', '10', 'whole number'),
        ('memory_limit', '8 gigs', "'8GiB'"),
        ('max_trial_duration', '-1s', "'45s'"),
        ('profiler', 'cuda', 'MemoryProfiler'),
    ],
)
def test_a_bad_value_is_refused_when_it_is_set(name, value, message):
    with pytest.raises(ValueError, match=f'config.{name}: .*{message}'):
        RetiariiExeConfig('local', **{name: value})


@pytest.mark.parametrize(('platform', 'message'), [('locl', "Did you mean 'local'"), ('remote', 'Ray')])
def test_an_unknown_platform(platform, message):
    with pytest.raises(ValueError, match=message):
        RetiariiExeConfig(platform)


def test_a_limit_without_a_profiler_is_refused_before_anything_is_made(make_config, tmp_path):
    with pytest.raises(ValueError, match='config.memory_limit needs .* MemoryProfiler'):
        search().run(make_config(memory_limit='1GiB'))
    assert not (tmp_path / 'runs').exists()


def test_units():
    assert [parse_bytes(each) for each in ('8GiB', '1.5 kb', 7, 1e3)] == [8 << 30, 1500, 7, 1000]
    assert [parse_count(each) for each in ('3.5M', '2B')] == [3_500_000, 2_000_000_000]
    assert [parse_duration(each) for each in ('45s', '30m', '2h', timedelta(days=1))] == [45, 1800, 7200, 86400]


@pytest.mark.parametrize('field', [{'memory_limit': 8}, {'limits': {'peak_reserved': 8}}])
def test_a_memory_limit_of_a_few_bytes_gets_a_warning(field):
    with pytest.warns(UserWarning, match="Did you mean '8GiB'"):
        RetiariiExeConfig(**field)
