"""Loops in many habits, each followed by `profile_run` and then run to its end on the CPU."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from retiarii_py import resumable
from retiarii_py.profiler import profile_run
from tests.profiler.test_against_cpu import real_levels, tensor_peak

X = torch.randn(1024, 16)
Y = torch.randint(64, (1024,))
DATA = TensorDataset(X, Y)
LOOPS = []


def loop(function):
    LOOPS.append(function)
    return function


def net(width=256, inputs=16, outputs=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs)
    )


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), foreach=True, **options)  # the default on CUDA


def batches(device, size=128):
    """The host's batches are views, so that the real run allocates only what the GPU would."""
    for rows in DataLoader(range(len(X)), size, collate_fn=lambda rows: slice(rows[0], rows[-1] + 1)):
        yield X[rows].to(device, copy=True), Y[rows].to(device, copy=True)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def epoch(model, optimizer, device):
    model.train()
    for x, y in batches(device):
        update(optimizer, F.cross_entropy(model(x), y))


@torch.no_grad()
def accuracy(model, device, size):
    model.eval()
    return sum((model(x).argmax(1) == y).sum().item() for x, y in batches(device, size)) / len(DATA)


@loop
def plain(device):
    model = net().to(device)
    epoch(model, adam(model), device)


@loop
def validates_on_larger_batches(device):
    model = net().to(device)
    optimizer = adam(model)
    for _ in range(3):
        epoch(model, optimizer, device)
        print(f'{accuracy(model, device, 1024):.1%}')


@loop
def grows_its_batches_with_the_epoch(device):
    model = net().to(device)
    optimizer = adam(model)
    for number in range(4):
        size = 32 * 2**number
        model.train()
        for x, y in batches(device, size):
            update(optimizer, F.cross_entropy(model(x), y))
        accuracy(model, device, 4 * size)


def thawing(device, is_due):
    model = net().to(device)
    model[:3].requires_grad_(False)
    optimizer = adam(model)
    for number in range(5):
        if is_due(number):
            model.requires_grad_(True)
        epoch(model, optimizer, device)
        accuracy(model, device, 64)


@loop
def thaws_from_a_later_epoch_on(device):
    thawing(device, lambda number: number >= 3)


@loop
def thaws_after_one_epoch(device):
    thawing(device, lambda number: number == 1)


@loop
def starts_a_critic_at_a_later_epoch(device):
    model = net(outputs=16).to(device)
    critic = net(512, outputs=1).to(device)
    optimizers = adam(model), adam(critic)
    for number in range(4):
        model.train()
        for x, _ in batches(device):
            if number < 3:
                update(optimizers[0], F.mse_loss(model(x), x))
            else:
                update(optimizers[1], critic(model(x).detach()).mean())
                update(optimizers[0], -critic(model(x)).mean())
        accuracy(model, device, 256)


@loop
def keeps_a_snapshot_of_each_epoch(device):
    model = net().to(device)
    optimizer = adam(model)
    snapshots = []
    for _ in range(7):
        epoch(model, optimizer, device)
        accuracy(model, device, 512)
        snapshots.append(copy.deepcopy(model))


@loop
def adds_a_penalty_to_some_steps(device):
    model = net().to(device)
    optimizer = adam(model)
    for position, (x, y) in enumerate(batches(device)):
        loss = F.cross_entropy(model(x), y)
        if position % 6 == 5:
            loss = loss + model(x.repeat(3, 1)).square().mean()
        update(optimizer, loss)


@loop
def validates_before_each_epoch(device):
    model = net().to(device)
    optimizer = adam(model)
    for number in range(4):
        accuracy(model, device, 64)
        model.train()
        for x, y in batches(device, 64 * 2**number):
            update(optimizer, F.cross_entropy(model(x), y))


@loop
def fills_a_buffer_before_it_learns(device):
    model = net().to(device)
    optimizer = adam(model)
    buffer = []
    for _ in range(30):
        with torch.no_grad():
            buffer.append(model(X[:64].to(device, copy=True))[:, :16].clone())
        if len(buffer) > 5:
            update(optimizer, model(buffer[-3]).sum())


@loop
def alternates_between_two_kinds_of_epoch(device):
    model = net().to(device)
    optimizer = adam(model)
    for number in range(5):
        model.train()
        for x, y in batches(device, 128 if number % 2 == 0 else 256):
            update(optimizer, F.cross_entropy(model(x), y))
        accuracy(model, device, 64)


@loop
def acts_and_updates_twice_in_each_step(device):
    model = net().to(device)
    optimizer = adam(model)
    for step in range(12):
        x = X[:32].to(device, copy=True)
        with torch.no_grad():
            model.eval()(x)
        update(optimizer, model.train()(x).sum())
        update(optimizer, model(x).square().sum())
        if (step + 1) % 5 == 0:
            accuracy(model, device, 1024)


@loop
def grows_its_validation_in_a_resumable_loop(device):
    model = net().to(device)
    optimizer = adam(model)
    for number in resumable(range(4), model, optimizer):
        for x, y in batches(device, 256 if number == 3 else 128):
            update(optimizer, F.cross_entropy(model.train()(x), y))
        accuracy(model, device, 128 << number)


@loop
def validates_only_after_the_last_epoch(device):
    model = net().to(device)
    optimizer = adam(model)
    for _ in range(5):
        epoch(model, optimizer, device)
    accuracy(model, device, 1024)


@loop
def validates_every_few_steps(device):
    model = net().to(device)
    optimizer = adam(model)
    for step in range(1, 21):
        update(optimizer, model(torch.randn(32, 16, device=device)).square().mean())
        if step % 10 == 0:
            accuracy(model, device, 1024)


@loop
def forgets_no_grad_in_validation(device):
    model = net().to(device)
    optimizer = adam(model)
    for _ in range(2):
        epoch(model, optimizer, device)
        model.eval()
        for x, y in batches(device, 512):
            loss = F.cross_entropy(model(x), y)
    return loss.item()


@loop
def keeps_its_logits(device):
    model = net(outputs=1024).to(device)
    optimizer = adam(model)
    for x, y in batches(device, 256):
        logits = model(x)
        update(optimizer, F.cross_entropy(logits, y))


@loop
def collects_all_predictions(device):
    model = net(32, outputs=1024).to(device)
    epoch(model, adam(model), device)
    with torch.no_grad():
        return [model(x) for x, _ in batches(device, 32)]


@loop
def concatenates_predictions_as_it_goes(device):
    model = net(8, outputs=512).to(device)
    epoch(model, adam(model), device)
    scores = torch.zeros(0, 512, device=device)
    with torch.no_grad():
        for x, _ in batches(device, 8):
            scores = torch.cat([scores, model(x)])


@loop
def accumulates(device):
    model = net().to(device)
    optimizer = adam(model)
    for index, (x, y) in itertools.chain(enumerate(batches(device, 64)), enumerate(batches(device, 64))):
        (F.cross_entropy(model(x), y) / 8).backward()
        if index % 8 == 7:
            optimizer.step()
            optimizer.zero_grad()


@loop
def clips_and_schedules(device):
    model = net().to(device)
    optimizer = adam(model, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=8)
    for x, y in batches(device):
        loss = F.cross_entropy(model(x), y)
        assert torch.isfinite(loss) and not loss.isnan()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)


@loop
def keeps_a_moving_average(device):
    model = net().to(device)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = adam(model)
    for x, y in batches(device):
        update(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                old.lerp_(new, 0.01)
    accuracy(average, device, 512)


@loop
def averages_weights(device):
    model = net().to(device)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn())
    optimizer = adam(model)
    for _ in range(4):
        epoch(model, optimizer, device)
        average.update_parameters(model)


@loop
def distils_a_teacher(device):
    teacher = net(512).to(device).eval()
    student = net(64).to(device)
    optimizer = adam(student)
    for x, _ in batches(device):
        with torch.no_grad():
            target = teacher(x).softmax(1)
        update(optimizer, F.cross_entropy(student(x), target))


@loop
def trains_a_gan(device):
    generator = net(outputs=16).to(device)
    critic = net(128, outputs=1).to(device)
    optimizers = adam(generator), adam(critic)
    for index, (x, _) in enumerate(batches(device, 64)):
        fake = generator(torch.randn_like(x))
        update(optimizers[1], critic(fake.detach()).mean() - critic(x).mean())
        if index % 3 == 2:
            update(optimizers[0], -critic(fake).mean())


@loop
def attacks_its_inputs(device):
    model = net().to(device)
    optimizer = adam(model)
    for x, y in batches(device, 256):
        for _ in range(3):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
            x = x + 0.01 * gradient.sign()
        update(optimizer, F.cross_entropy(model(x.detach()), y))


@loop
def checkpoints(device):
    blocks = nn.ModuleList(net(outputs=16) for _ in range(3)).to(device)
    optimizer = torch.optim.SGD(blocks.parameters(), 0.1, foreach=True)
    for x, _ in batches(device, 256):
        for block in blocks:
            x = checkpoint(lambda x, block=block: block(x + torch.ones(16, device=x.device)), x, use_reentrant=False)
        update(optimizer, x.sum())


@loop
def tunes_only_the_head(device):
    model = net().to(device).requires_grad_(False)
    model[-1] = nn.Linear(256, 64).to(device)
    epoch(model, adam(model[-1]), device)


@loop
def ties_weights_and_makes_the_optimizer_first(device):
    model = nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    model[3].weight = model[1].weight
    optimizer = adam(model)
    epoch(model.to(device), optimizer, device)


@loop
def trains_one_model_after_another(device):
    for width in (128, 384):
        model = net(width).to(device)
        optimizer = adam(model)
        epoch(model, optimizer, device)
        del model, optimizer


@loop
def has_no_module_and_no_optimizer(device):
    first = torch.randn(16, 512, device=device, requires_grad=True)
    second = torch.randn(512, 64, device=device, requires_grad=True)
    for x, y in batches(device):
        F.cross_entropy((x @ first).tanh() @ second, y).backward()
        with torch.no_grad():
            for weight in (first, second):
                weight -= 0.1 * weight.grad
                weight.grad = None


@loop
def holds_all_data_on_the_device(device):
    x = X.to(device, copy=True)
    y = Y.to(device, copy=True)
    model = net().to(device)
    optimizer = adam(model)
    for _ in range(2):
        order = torch.randperm(len(x), device=device)
        for start in range(0, len(x), 128):
            rows = order[start : start + 128]
            update(optimizer, F.cross_entropy(model(x[rows]), y[rows]))
        with torch.no_grad():
            model(x).argmax(1).eq(y).float().mean().item()


@loop
def draws_batches_with_next(device):
    model = net().to(device)
    optimizer = adam(model)
    stream = iter(DataLoader(DATA, 64))
    step = 0
    while step < 12:
        x, y = next(stream)
        update(optimizer, F.cross_entropy(model(x.to(device)), y.to(device)))
        step += 1


@loop
def pads_ragged_batches(device):
    model = net().to(device)
    optimizer = adam(model)
    rows = [X[:length] for length in (8, 16, 24, 8, 16, 24, 8, 16, 24, 8, 400, 16)]
    for x in DataLoader(rows, 2, collate_fn=nn.utils.rnn.pad_sequence):
        update(optimizer, model(x.to(device)).sum())


@pytest.mark.parametrize('train', LOOPS, ids=lambda train: train.__name__)
def test_the_tensors_at_the_peak_are_those_of_a_real_run(train):
    predicted = tensor_peak(profile_run(train, 'cuda'))
    assert predicted == pytest.approx(max(real_levels(lambda: train('cpu'))), rel=0.005)
