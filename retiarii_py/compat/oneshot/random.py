"""`SinglePathTrainer`, and the modules that it and `EnasTrainer` put in the place of choices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..._util.torch_compat import children_of
from ...nn import ChosenInputs, InputChoice, LayerChoice
from ...oneshot.policies.single_path import SinglePath
from ...oneshot.rehearsal import rehearse
from ...oneshot.supernet.selection import Selection
from ...space.decision import Sample
from ._trainer import Metrics, SupernetTrainer, ValidationData

__all__ = ['PathSamplingInputChoice', 'PathSamplingLayerChoice', 'RandomTrainer', 'SinglePathTrainer']


class _Sampled(nn.Module):
    """A choice that runs what `sampled` says: the position of a candidate, or a list of positions."""

    def __init__(self, choice: LayerChoice | InputChoice) -> None:
        super().__init__()
        self.label = choice.label
        self._decision: Any = choice._decision
        self._selection = Selection()  # a trainer puts its supernet's here

    @property
    def sampled(self) -> Any:
        setting = self._selection.settings.get(self.label)
        return self._decision.option(setting) if self._decision.kind == 'input' and type(setting) is int else setting

    @sampled.setter
    def sampled(self, value: Any) -> None:
        value = value.tolist() if hasattr(value, 'tolist') else value
        if self._decision.kind == 'input' and isinstance(value, int):
            value = [value]
        self._selection.settings = {**self._selection.settings, self.label: value}

    def _positions(self) -> list[int]:
        if (sampled := self.sampled) is None:
            raise RuntimeError(f'Nothing is sampled for {self.label!r}: set its `sampled` before the forward pass.')
        return [sampled] if isinstance(sampled, int) else list(sampled)

    def __len__(self) -> int:
        return len(self._decision.candidates)

    @property
    def mask(self) -> Tensor:
        """For each candidate, whether it is sampled."""
        positions = [] if self.sampled is None else self._positions()
        return torch.tensor([each in positions for each in range(len(self))])


class PathSamplingLayerChoice(_Sampled):
    """Runs the sampled candidate of a `LayerChoice`, or adds the outputs of several. `op_names` names them."""

    def __init__(self, layer_choice: LayerChoice) -> None:
        super().__init__(layer_choice)
        self.op_names = list(layer_choice.names)
        children_of(self).update(children_of(layer_choice))

    def forward(self, *args: object, **kwargs: object) -> Any:
        outputs = [children_of(self)[self.op_names[each]](*args, **kwargs) for each in self._positions()]  # type: ignore[misc]
        return outputs[0] if len(outputs) == 1 else sum(outputs)


class PathSamplingInputChoice(_Sampled):
    """Reduces the sampled inputs of an `InputChoice`."""

    def __init__(self, input_choice: InputChoice) -> None:
        super().__init__(input_choice)
        self.n_candidates = input_choice.n_candidates
        self.n_chosen = input_choice.n_chosen
        self.reduction = input_choice.reduction

    def forward(self, input_tensors: Sequence[Tensor]) -> Any:
        return ChosenInputs(self._positions(), self.reduction)(input_tensors)


class PathTrainer(SupernetTrainer):
    """A trainer that trains one path on each batch."""

    optimizer: torch.optim.Optimizer
    grad_clip: float | None = None

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings, replacements=(PathSamplingLayerChoice, PathSamplingInputChoice))  # type: ignore[misc]
        for _, module in self.nas_modules:
            module._selection = self._mixer.selection
        self._rehearsed = False

    def _resample(self) -> Any:
        raise NotImplementedError

    def _train_weights(self, epoch: int) -> None:
        self.model.train()
        record = self._meter(epoch, self.train_loader)
        for step, (x, y) in enumerate(self._batches(self.train_loader)):
            if not self._rehearsed:
                rehearse(self._policy, self.model, x)
                self._rehearsed = True
            self._resample()
            logits, loss = self._logits_and_loss(x, y)
            self._descend(self.optimizer, loss, self.grad_clip)
            record(step, logits, y, loss)


class SinglePathTrainer(PathTrainer):
    """Trains a random path on each batch.

    Args:
        model: The space. It becomes a supernet in place.
        loss: Takes the output and the target.
        metrics: Takes the same, and returns a dict of values to log.
        optimizer: Of the model's weights.
        num_epochs: How long `fit` searches.
        dataset_train: What the weights train on.
        dataset_valid: What `export` scores paths on.
        batch_size: Of both loaders.
        workers: The processes of each loader.
        device: By default the GPU, if there is one.
        log_frequency: Steps between log lines. By default there are none.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        metrics: Metrics,
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset_train: Dataset,
        dataset_valid: Dataset,
        batch_size: int = 64,
        workers: int = 4,
        device: torch.device | str | int | None = None,
        log_frequency: int | None = None,
    ) -> None:
        super().__init__(model, loss, metrics, num_epochs, batch_size, workers, device, log_frequency)
        self.optimizer = optimizer
        self.dataset_train = dataset_train
        self.dataset_valid = dataset_valid
        self.train_loader = DataLoader(dataset_train, batch_size, shuffle=True, num_workers=workers)
        self.valid_loader = DataLoader(dataset_valid, batch_size, num_workers=workers)
        self._policy = SinglePath(self._mixer)

    def _resample(self) -> Sample:
        path = self._policy.random_path()
        self._mixer.apply(path)
        return self._sample(path)

    def _train_one_epoch(self, epoch: int) -> None:
        self._train_weights(epoch)

    def _validate_one_epoch(self, epoch: int) -> None:
        self.model.eval()
        record = self._meter(epoch, self.valid_loader, 'Validation Step')
        with torch.no_grad():
            for step, (x, y) in enumerate(self._batches(self.valid_loader)):
                self._resample()
                logits, loss = self._logits_and_loss(x, y)
                record(step, logits, y, loss)

    def fit(self) -> None:
        for epoch in range(self.num_epochs):
            self._train_one_epoch(epoch)
            self._validate_one_epoch(epoch)

    def export(self) -> Sample:
        """Search for the path with the least validation loss, select it, and return it as a sample."""
        data: Any = ValidationData(self, lambda logits, y: -self.loss(logits, y))
        self._policy.end_epoch(data, len(self.train_loader))
        best = self._policy.finalists(data, self._policy.best(), admits=lambda path: True)[0]
        self._mixer.apply(best)
        return self._sample(best)


RandomTrainer = SinglePathTrainer
