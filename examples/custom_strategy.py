"""A strategy of your own: hill climbing, on a space whose metric is a formula so that it runs in a second."""

from typing import Any

from retiarii_py import FunctionalEvaluator, RetiariiExeConfig, RetiariiExperiment, Trial, model_wrapper, nn
from retiarii_py.strategy import Proposal, Strategy


class HillClimbing(Strategy):
    """Changes one label of the best trial so far."""

    def reset(self) -> None:
        self.best: Trial | None = None

    def tell(self, trial: Trial) -> None:
        if trial.status == 'succeeded' and (self.best is None or self.score(trial) > self.score(self.best)):
            self.best = trial

    def ask(self) -> Proposal | dict[str, Any] | None:
        if self.best is None or not self.best.sample:
            return self.random_sample()
        for _ in range(50):
            child = self.neighbour(self.best.sample)
            if self.is_new(child):
                return Proposal(child, parent_id=self.best.id)
        return self.random_sample()  # its neighbours seem to have been tried

    def neighbour(self, sample: dict[str, Any]) -> dict[str, Any]:
        changed = self.rng.choice(list(sample))
        return self.sample_like({label: value for label, value in sample.items() if label != changed})


@model_wrapper
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([8, 16, 32, 64], label='width')
        self.stem = nn.Linear(8, width)
        self.body = nn.Repeat(
            lambda i: nn.LayerChoice({'linear': nn.Linear(width, width), 'relu': nn.ReLU()}, label=f'op{i}'),
            (1, 5),
            label='depth',
        )


def closeness_to_a_size(model_cls: type[nn.Module]) -> float:
    return -abs(sum(parameter.numel() for parameter in model_cls().parameters()) - 3500)


if __name__ == '__main__':
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(closeness_to_a_size), strategy=HillClimbing(seed=0))
    experiment.run(RetiariiExeConfig('inline', max_trial_number=30))
    print(experiment.export_top_models()[0])
