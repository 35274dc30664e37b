"""What the engine tests share. Workers import this module, so it stays light."""

import os
import queue
import time
from contextlib import closing, contextmanager

import psutil
import torch

import retiarii_py.nn as nn
from retiarii_py import Cost, FunctionalEvaluator, current_trial, model_wrapper
from retiarii_py.engines.base import Broken, Finished, Job, Notice, Resources, Setup, Started
from retiarii_py.mutators import SearchSpace

GiB = 1024**3
PATIENCE = 200


@model_wrapper
class Net(nn.Module):
    CLASSES = 3

    def __init__(self, widths=(2,)):
        super().__init__()
        width = nn.ValueChoice(list(widths), label='width')
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Linear(width, self.CLASSES))

    def forward(self, x):
        return self.layers(x)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, 'it never happened'
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def obey(model_cls, orders):
    """A trial that says where it runs, then waits until the test tells it how to end."""
    order = orders / f'{current_trial().id}.order'
    partial = order.with_suffix('.partial')
    partial.write_text(f'{os.getpid()} {os.environ.get("CUDA_VISIBLE_DEVICES", "unset")}')
    partial.replace(order.with_suffix('.here'))
    word = wait_until(lambda: order.exists() and order.read_text())
    order.with_suffix('.here').unlink()
    order.unlink()
    if word == 'overflow':
        raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')
    if word != 'succeed':
        raise RuntimeError(word)
    return 1.0


class Driver:
    """Plays the search loop's part, with trials that `obey`."""

    def __init__(self, directory):
        self.directory, self.events, self.seen = directory, queue.SimpleQueue(), []

    def submit(self, id, gib=None, **gib_by_gpu):
        costs = {kind: Cost(0, int(size * GiB), 0, 0) for kind, size in gib_by_gpu.items()}
        cost = None if gib is None else Cost(0, int(gib * GiB), 0, 0)
        self.engine.submit(Job(id, {'width': 2}, self.directory / str(id), 0, 'run', cost, costs_by_gpu=costs))

    def take(self, kind, matches):
        while not (found := [event for event in self.seen if isinstance(event, kind) and matches(event)]):
            if isinstance(event := self.events.get(timeout=PATIENCE), Broken):
                raise event.error
            self.seen.append(event)
        self.seen.remove(found[0])
        return found[0]

    def notice(self, words):
        return self.take(Notice, lambda event: words in event.text).text

    def running(self, id):
        """Wait for a trial to start. Returns its details, its pid and its CUDA_VISIBLE_DEVICES."""
        details = self.take(Started, lambda event: event.trial_id == id).details
        wait_until((here := self.directory / f'{id}.here').exists)
        pid, visible = here.read_text().split(' ')
        return {**details, 'pid': int(pid), 'visible': visible}

    def waits(self, id):
        return not (self.directory / f'{id}.here').exists()

    def order(self, id, word):
        (order := self.directory / f'{id}.order').write_text(word)
        wait_until(lambda: not order.exists())

    def finish(self, id, word='succeed'):
        self.order(id, word)
        return self.take(Finished, lambda event: event.trial_id == id).outcome


@contextmanager
def driving(engine_class, directory, concurrency, gpus, reuse_workers=True, **resources):
    driver = Driver(directory)
    space = SearchSpace(Net(), FunctionalEvaluator(obey, orders=directory), None)
    setup = Setup(space, directory, concurrency, gpus, Resources(**resources), reuse_workers=reuse_workers)
    with closing(engine_class(setup, driver.events.put)) as driver.engine:
        yield driver
