"""Sizes, durations and shapes as people type them."""

import argparse

import pytest

from retiarii_py.cli.arguments import InputSpec, add_input
from retiarii_py.units import parse_duration, small_size_warning

DURATIONS = {
    '1h30m': 5400,
    '1h 30min': 5400,
    '01:30:00': 5400,
    '1-12:00:00': 129600,
    '2 hours': 7200,
    '1.5 Hours': 5400,
    '2 days, 1 hour': 176400,
    '30 sec': 30,
    '10 mins': 600,
    '0.01m': 0.6,
    '5ms': 0.005,
    '250us': 0.00025,
    '500µs': 0.0005,
    '1e3': 1000,
}


@pytest.mark.parametrize(('text', 'seconds'), DURATIONS.items())
def test_a_duration_is_read(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize('text', ['1:30', '-1h30m', '0 hours', '00:00:00', '0s', 'soon', '', '1h30', '2 months'])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match='1h30m'):
        parse_duration(text)


def test_too_few_bytes_get_a_suggestion():
    for value, meant in [(8, '8GiB'), (0.8, '0.8GiB'), ('24', '24GiB'), (16384, '16384MiB')]:
        assert f"Did you mean '{meant}'?" in small_size_warning('memory_limit', value)
    assert [small_size_warning('memory_limit', value) for value in ('8GiB', '100KiB', 2**30)] == [None] * 3


def read_input(text):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_input(parser, required=True, help='')
    return parser.parse_args([f'--input={text}']).input[0]


@pytest.mark.parametrize('text', ['8x3', '(8, 3)', '[8,3]', '8, 3', '8 3', '8 x 3', '(8, 3,)', 'torch.Size([8, 3])'])
def test_a_shape_is_read(text):
    assert read_input(text) == InputSpec(None, (8, 3), 'float32')
    assert read_input(f'ids={text}:torch.int64') == InputSpec('ids', (8, 3), 'int64')


@pytest.mark.parametrize('text', ['(8, 3]', '(8, -3)', '(8, 0)', '()', '8,,3', '(8.5, 3)'])
def test_a_wrong_shape_is_refused(text):
    with pytest.raises(argparse.ArgumentError, match='not a shape'):
        read_input(text)
