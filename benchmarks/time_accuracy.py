"""Predicted times against measurements that the fit did not see, beside other predictors.

    python benchmarks/time_accuracy.py [--data DIR] [--cache DIR] [--worst N]

Each test fits the constants anew without its own rows. FLOPs and the roofline are scaled to fit their test rows.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import time_data
import time_fit
from scipy import stats
from time_data import Row

from retiarii_py.profiler.cuda.gpus import find_gpu
from retiarii_py.profiler.timing.model import TimeModel
from retiarii_py.profiler.timing.operands import bytes_of

FOLDS = 5
UNSEEN_GPUS = ('H100', 'L4', 'A100 PCIe')  # by NeuSight too


class Experiment:
    """All rows, and predictions for some of them from a fit on others."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.fitting = [(row, time_fit.terms_of_row(row)) for row in rows if time_fit.is_for_fitting(row)]

    def table(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.table == name]

    def predict(self, rows: Sequence[Row], leave_out: Callable[[Row], bool] = lambda row: False) -> np.ndarray:
        table = time_fit.fit(*zip(*(pair for pair in self.fitting if not leave_out(pair[0])), strict=True))
        models = {gpu: TimeModel(find_gpu(gpu), table) for gpu in {row.gpu for row in rows}}
        return np.array([models[row.gpu].time(row.operators).total for row in rows])

    def predict_by_family(self, rows: Sequence[Row]) -> np.ndarray:
        """Each row from a fit that has no model of its family, on any GPU, in inference or in training."""
        families = sorted({row.group for row in rows})
        predicted = np.zeros(len(rows))
        for fold in range(FOLDS):
            left_out = set(families[fold::FOLDS])
            chosen = [index for index, row in enumerate(rows) if row.group in left_out]
            predicted[chosen] = self.predict([rows[i] for i in chosen], lambda row, out=left_out: row.group in out)
        return predicted


def measured(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.seconds for row in rows])


def flops(row: Row) -> float:
    return sum(op.flops for op in row.operators)


def roofline(row: Row) -> float:
    """Each operator takes the longer of its FLOPs at the peak rate and its bytes at the full bandwidth."""
    sheet = find_gpu(row.gpu).sheet
    rate = 1e12 * (sheet.tensor_tflops if row.table.startswith('timm') else sheet.fp32_tflops)
    bandwidth = 1e9 * sheet.bandwidth_gb_s
    return sum(max(op.flops / rate, bytes_of(op.call) / bandwidth) for op in row.operators if op.call)


def scaled(peer: Callable[[Row], float], rows: Sequence[Row]) -> np.ndarray:
    values = np.array([peer(row) for row in rows])
    return values * np.median(measured(rows) / values)


def report(title: str, rows: Sequence[Row], predictions: dict[str, np.ndarray]) -> None:
    print(f'\n{f"{title}, {len(rows)} rows":64}{"median":>8}{"mean":>8}{"90th":>8}{"rank":>8}')
    for name, predicted in predictions.items():
        errors = abs(predicted / measured(rows) - 1)
        rank = stats.spearmanr(predicted, measured(rows)).statistic
        print(f'  {name:62}{np.median(errors):8.1%}{errors.mean():8.1%}{np.quantile(errors, 0.9):8.1%}{rank:8.3f}')


def report_each(rows: Sequence[Row], predicted: np.ndarray, title: Callable[[Row], str]) -> None:
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[title(row)].append(index)
    for name, indices in sorted(groups.items()):
        chosen = [rows[index] for index in indices]
        peers = {'FLOPs': scaled(flops, chosen), 'roofline': scaled(roofline, chosen)}
        report(name, chosen, {'ours': predicted[indices], **peers})


def unaltered(rows: Sequence[Row]) -> list[bool]:
    """For each row, whether it is one of 'timm-defaults' that has the same operators however the table was run."""

    def calls(row: Row) -> list[object]:
        return [(op.name, op.call.args) for op in row.operators if op.call]

    inferred = {tuple(row.columns.values()): row for row in rows if row.table == 'timm'}
    twins = [inferred.get(tuple(row.columns.values())) if row.table == 'timm-defaults' else None for row in rows]
    return [twin is not None and calls(twin) == calls(row) for row, twin in zip(rows, twins, strict=True)]


def report_timm(experiment: Experiment, worst: int) -> None:
    rows = [row for row in experiment.rows if row.table.startswith('timm')]
    predicted = experiment.predict_by_family(rows)
    print(f'\n{len({row.columns["model"] for row in rows})} timm models of {len({row.group for row in rows})} families')
    report_each(rows, predicted, lambda row: f'{row.table}, family left out, {row.gpu}')
    beyond_doubt = [index for index, is_plain in enumerate(unaltered(rows)) if is_plain]
    title = 'timm-defaults, unaltered by any option, {0.gpu}'.format
    report_each([rows[index] for index in beyond_doubt], predicted[beyond_doubt], title)
    ratios = predicted / measured(rows)
    for index in np.argsort(-abs(np.log(ratios)))[:worst]:
        row = rows[index]
        print(f'{ratios[index]:6.2f} {row.table} {row.gpu} {row.columns["layout"]} {row.columns["model"]}')
    for gpu in sorted({row.gpu for row in experiment.table('timm')}):
        own = [row for row in experiment.table('timm') if row.gpu == gpu]
        report(
            f'timm, GPU left out, {gpu}', own, {'ours': experiment.predict(own, lambda row, gpu=gpu: row.gpu == gpu)}
        )


def report_neusight(experiment: Experiment) -> None:
    def theirs(rows: Sequence[Row]) -> dict[str, np.ndarray]:
        columns = {'NeuSight': 'neusight_ms', "NeuSight's roofline": 'roofline_ms'}
        return {name: np.array([float(row.columns[key]) / 1000 for row in rows]) for name, key in columns.items()}

    def is_unseen(row: Row) -> bool:
        return find_gpu(row.gpu).model in UNSEEN_GPUS

    rows = experiment.table('neusight-steps')
    report("NeuSight's steps, fitted on no step", rows, {'ours': experiment.predict(rows), **theirs(rows)})
    rows = [row for row in rows if is_unseen(row)]
    predicted = experiment.predict(rows, is_unseen)
    report(f"NeuSight's steps, {', '.join(UNSEEN_GPUS)} left out", rows, {'ours': predicted, **theirs(rows)})


def report_cells(experiment: Experiment) -> None:
    rows = [row for row in experiment.table('nb201') if row.group == 'test' and row.columns['batch'] != '32']
    report_each(
        rows, experiment.predict(rows), lambda row: f'nb201, cell left out, batch {row.columns["batch"]}, {row.gpu}'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    time_data.add_arguments(parser)
    parser.add_argument('--worst', type=int, default=0, help="list this many of timm's worst rows")
    args = parser.parse_args()
    recordings = time_data.Recordings(args.cache)
    experiment = Experiment([row for load in time_data.TABLES.values() for row in load(args.data, recordings)])
    report_timm(experiment, args.worst)
    report_neusight(experiment)
    report_cells(experiment)


if __name__ == '__main__':
    main()
