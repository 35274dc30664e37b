import os
import signal

import psutil

from retiarii_py.engines.base import Started
from retiarii_py.engines.local import LocalEngine
from tests.engines.parts import driving, wait_until


def test_a_worker_that_dies_before_it_reads_a_job_does_not_fail_it(tmp_path):
    with driving(LocalEngine, tmp_path, concurrency=1, gpus=0) as driver:
        driver.submit(1)
        first = driver.running(1)
        assert first['visible'] == ''
        driver.finish(1)
        os.kill(first['pid'], signal.SIGSTOP)
        wait_until(lambda: psutil.Process(first['pid']).status() == psutil.STATUS_STOPPED)
        driver.submit(2)
        driver.take(Started, lambda event: event.trial_id == 2)
        os.kill(first['pid'], signal.SIGKILL)
        assert driver.running(2)['pid'] != first['pid']
        assert driver.finish(2).status == 'succeeded'
