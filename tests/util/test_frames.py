import sysconfig

import numpy
import pytest

import retiarii_py
from retiarii_py._util.frames import is_installed


@pytest.mark.parametrize(
    'path', [sysconfig.get_path('stdlib'), sysconfig.__file__, numpy.__file__, retiarii_py.__file__]
)
def test_libraries_and_their_folders_are_installed(path):
    assert is_installed(path)


def test_the_users_files_are_not():
    assert not is_installed(__file__) and not is_installed(sysconfig.get_path('stdlib') + '-experiments')
