"""What the followed code sees, what the result says, and that nothing is left behind."""

import atexit
import copy
import functools
import glob
import importlib
import logging
import os
import queue
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from os import unlink
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import init_process_group
from torch.utils.data import DataLoader, Dataset

from retiarii_py.profiler import RunProfiler, UnsupportedOperation, profile, profile_run
from tests.profiler.run import test_loops_against_cpu as loops
from tests.profiler.run.test_loops_against_cpu import DATA, adam, epoch, net, update

MiB = 1 << 20


def train_briefly():
    model = net().cuda()
    epoch(model, adam(model), 'cuda')
    return model


def test_the_code_sees_a_gpu_of_the_named_kind():
    def look():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        assert torch.cuda.get_device_name() == 'T4' and torch.cuda.get_device_capability(0) == (7, 5)
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        host = torch.ones(1024, 1024)
        assert not host.is_cuda and torch.cuda.memory_allocated() == 0
        with torch.device('cuda'):
            made = torch.zeros(3)
        generator = torch.Generator(device='cuda').manual_seed(0)
        drawn = torch.randn(3, device=0, generator=generator)
        for x in (host.cuda(), host.to('cuda:0'), host.to(made), made.new_ones(2), drawn, torch.tensor([1]).to(0)):
            assert x.is_cuda and not x.is_meta and x.device == torch.device('cuda', 0)
            assert x.cpu().device.type == 'cpu'
        assert torch.cuda.FloatTensor(numpy.ones(2)).is_cuda and torch.ones(2).type(torch.cuda.LongTensor).is_cuda
        del x, made, drawn
        assert torch.cuda.max_memory_allocated() >= 12 * MiB and torch.cuda.memory_allocated() == 0
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        assert torch.arange(4, device='cuda').mul(2).tolist() == [0, 2, 4, 6]
        with torch.device('meta'):
            assert nn.Linear(4096, 4096).weight.is_meta
        assert nn.Linear(4096, 4096, device='meta').weight.device.type == 'meta'

    assert profile_run(look, gpu='T4').peak_allocated < 13 * MiB


def test_a_loop_like_the_step_of_profile_gets_its_figures():
    def train():
        model = net().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(10**9):
            model(torch.randn(4096, 16).cuda()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    run = profile_run(train)
    step = profile(net(), torch.empty(4096, 16))
    assert (run.params, run.flops, run.step_flops) == (step.params, step.flops, step.step_flops)
    assert run.peak_allocated == pytest.approx(step.peak_allocated, rel=0.01)
    assert run.breakdown['optimizer state'] == step.breakdown['optimizer state']
    assert run.by_module()['2']['flops'] == step.by_module()['2']['flops']
    assert run.fits(run.peak_reserved) and not run.fits(run.peak_allocated - 1)
    assert len(run.notes) == 1 and 'no validation was seen' in run.notes[0]


def test_the_result_says_where_the_peak_lies_and_what_holds_it():
    def train():
        model = net().cuda()
        optimizer = adam(model)
        while True:
            epoch(model, optimizer, 'cuda')
            model.eval()
            with torch.no_grad():
                images = torch.zeros(100_000, 16).cuda()
                scores = model(images)
            del images, scores

    result = profile_run(train)
    assert result.peak_part == 'validation' and 'scores = model(images)' in result.peak_line
    assert result.peak_by_part['training'] < result.peak_by_part['validation'] == result.peak_allocated
    largest, second, *_ = [holder for holder in result.holders if 'workspaces' not in holder.kind]
    assert (largest.kind, largest.nbytes) == ('activations', 2 * 100_000 * 256 * 4)
    assert second.kind == 'inputs' and 'images = ' in second.line
    assert 'The peak is in validation' in str(result)
    assert max(result.timeline(), key=lambda point: point['allocated'])['part'] == 'validation'


def test_a_teacher_is_part_of_training_and_is_not_counted_as_learning():
    result = profile_run(loops.distils_a_teacher, 'cuda')
    assert 'validation' not in result.peak_by_part
    assert result.params == sum(parameter.numel() for parameter in net(64).parameters())


@pytest.mark.parametrize('fused', [False, True])
def test_a_scaler_skips_no_update_and_autocast_halves_activations(fused):
    def train(amp):
        model = net().cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(enabled=amp)
        assert scaler.is_enabled() == amp
        for _ in range(100):
            with torch.autocast('cuda', enabled=amp):
                loss = model(torch.randn(65536, 16, device='cuda')).sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()

    full, half = (profile_run(train, amp).breakdown for amp in (False, True))
    assert half['optimizer state'] == full['optimizer state'] > 0
    assert half['activations'] == pytest.approx(full['activations'] / 2, rel=0.1)


def test_metrics_on_the_host_get_numbers_of_the_right_kind():
    def train():
        model = train_briefly()
        logits = model(loops.X.cuda()).detach()
        assert numpy.isfinite(logits.cpu().numpy()).all()
        assert set(logits.argmax(1).tolist()) <= set(range(64))
        losses = torch.zeros(2)
        losses[0] = logits.sum()
        assert f'{logits.mean():.1f}' == '1.0'

    assert not any('random' in note for note in profile_run(train).notes)


def test_weights_take_no_memory_on_the_host(tmp_path):
    def train():
        before = psutil.Process().memory_info().rss
        model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(4))).half()
        torch.save(model.state_dict(), tmp_path / 'weights.pt')
        copied = copy.deepcopy(model)
        copied.load_state_dict(torch.load(tmp_path / 'weights.pt'))
        assert psutil.Process().memory_info().rss - before < 100 * MiB
        copied.cuda()

    assert profile_run(train).breakdown['weights'] == 4 * 8193 * 8192 * 2


@pytest.mark.filterwarnings('ignore:.*torch.jit')
def test_no_file_changes_and_the_run_finds_what_it_wrote(tmp_path, capsys):
    (tmp_path / 'old').mkdir()
    for name in ('best.pt', 'log.txt', 'old/data'):
        (tmp_path / name).write_text('mine')

    def train():
        model = train_briefly()
        torch.save(model.state_dict(), tmp_path / 'best.pt')
        model.load_state_dict(torch.load(tmp_path / 'best.pt', map_location='cuda'))
        with open(tmp_path / 'log.txt', 'a') as file:
            file.write(' and more')
        assert (tmp_path / 'log.txt').read_text() == 'mine and more'
        os.makedirs(tmp_path / 'new' / 'deep')
        numpy.save(tmp_path / 'new' / 'deep' / 'a.npy', numpy.zeros(3))
        assert os.listdir(tmp_path / 'new' / 'deep') == ['a.npy']
        with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
            pass
        os.replace(file.name, tmp_path / 'log.txt')
        os.rename(tmp_path / 'old' / 'data', tmp_path / 'moved')
        assert not os.listdir(tmp_path / 'old') and (tmp_path / 'moved').read_text() == 'mine'
        shutil.rmtree(tmp_path / 'old')
        assert not (tmp_path / 'old').exists()
        os.makedirs(tmp_path / 'old')
        torch.jit.trace(nn.Tanh(), loops.X).save(str(tmp_path / 'best.pt'))
        shutil.copy2(tmp_path / 'best.pt', tmp_path / 'copy.pt')
        writer = threading.Thread(target=Path.touch, args=[tmp_path / 'from a thread'])
        writer.start()
        writer.join()
        logging.getLogger('a script').addHandler(logging.FileHandler(tmp_path / 'train.log'))
        print('made up')

    profile_run(train)
    files = {path.name: path.is_file() and path.read_text() for path in tmp_path.rglob('*')}
    assert files == {'best.pt': 'mine', 'log.txt': 'mine', 'old': False, 'data': 'mine'}
    assert capsys.readouterr().out == '' and not logging.getLogger('a script').handlers


@pytest.mark.parametrize('harm', [os.remove, lambda path, rmtree=shutil.rmtree: rmtree(path.parent)])
def test_a_function_imported_by_name_cannot_harm_a_file(tmp_path, harm):
    path = tmp_path / 'best.pt'
    path.write_text('mine')
    with pytest.raises(UnsupportedOperation, match='would really change'):
        profile_run(harm, path)
    profile_run(lambda: (train_briefly(), open(file=path, mode='w').close()))
    assert path.read_text() == 'mine'


@pytest.fixture
def best(tmp_path):
    """A checkpoint of the user's, which the test must leave alone in its folder."""
    path = tmp_path / 'best.pt'
    path.write_text('mine')
    yield path
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b'mine'


def test_what_the_users_module_has_imported_by_name_is_replaced_too(best):
    def train():
        init_process_group('nccl', rank=0, world_size=2)
        assert torch.distributed.get_world_size() == 2
        unlink(best)
        assert not best.exists()
        train_briefly()

    assert profile_run(train).params and unlink is os.unlink


def test_a_module_that_one_run_has_imported_is_intercepted_in_the_next(best, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp('code')
    (folder / 'tidying.py').write_text('from os import remove\ndef tidy(path):\n    remove(path)\n')
    monkeypatch.syspath_prepend(folder)
    profile_run(lambda: (importlib.import_module('tidying').tidy(best), train_briefly()))
    tidy = sys.modules.pop('tidying').tidy
    assert profile_run(lambda: (tidy(best), train_briefly())).params


def test_searching_a_folder_finds_the_changes_of_the_run(best):
    def train():
        (best.parent / 'runs').mkdir()
        (best.parent / 'part').write_text('new')
        os.replace(best.parent / 'part', dst=best.parent / 'runs' / 'last.pt')
        best.unlink()
        assert glob.glob(f'{best.parent}/**/*.pt', recursive=True) == [f'{best.parent}/runs/last.pt']
        assert [(folders, files) for _, folders, files in os.walk(best.parent)] == [(['runs'], []), ([], ['last.pt'])]
        train_briefly()

    assert profile_run(train).params


@pytest.mark.filterwarnings('ignore:.*torch.jit', 'ignore:The given buffer')
@pytest.mark.parametrize('kind', ['jit', 'export', 'safetensors'])
def test_what_compiled_code_saves_is_read_back_from_the_scratch_folder(best, kind):
    if kind == 'safetensors':
        library = pytest.importorskip('safetensors.torch')
        save, load, saved = library.save_file, library.load_file, {'x': loops.X}
    else:
        library = getattr(torch, kind)
        saved = torch.jit.trace(nn.Tanh(), loops.X) if kind == 'jit' else torch.export.export(nn.Tanh(), (loops.X,))
        save, load = (lambda *args: library.save(*args)), (lambda path: library.load(path))

    def train():
        save(saved, best)
        assert load(best) is not None
        train_briefly()

    assert profile_run(train).params


def test_a_link_in_a_temporary_folder_does_not_lead_to_the_real_file(best):
    def train():
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, 'outputs')
            link.symlink_to(best.parent)
            assert (link / 'best.pt').read_text() == 'mine'
            (link / 'best.pt').write_text('made up')
        train_briefly()

    assert profile_run(train).params


def test_nothing_is_saved_after_the_run_by_its_threads_or_handlers(best, monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, 'register', at_exit.append)
    handler = signal.getsignal(signal.SIGTERM)
    pool = ThreadPoolExecutor(1)

    def save(*_):
        time.sleep(0.3)
        best.write_text('made up')

    def train():
        atexit.register(save)
        signal.signal(signal.SIGTERM, save)
        train_briefly()
        pool.submit(save)

    notes = profile_run(train).notes
    pool.shutdown()
    assert save not in at_exit and signal.getsignal(signal.SIGTERM) == handler
    assert not any('still at work' in note for note in notes)


def test_opencv_writes_no_image(best, monkeypatch):
    cv2 = types.ModuleType('cv2')
    cv2.imwrite = lambda path, image: pytest.fail('compiled code would write the file')
    monkeypatch.setitem(sys.modules, 'cv2', cv2)
    assert profile_run(lambda: cv2.imwrite(str(best), None) and train_briefly()).params


def test_nothing_is_sent_to_the_hub(best, monkeypatch):
    hub = pytest.importorskip('huggingface_hub')
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)  # so any request would raise
    monkeypatch.setitem(globals(), 'upload_folder', hub.upload_folder)

    def train():
        repository = hub.create_repo('me/model').repo_id
        hub.HfApi().upload_file(path_or_fileobj=best, path_in_repo='best.pt', repo_id=repository)
        globals()['upload_folder'](folder_path=best.parent, repo_id='me/model')
        hub.create_tag('me/model', tag='best')
        train_briefly()

    assert profile_run(train).params


def test_sharding_is_refused():
    from torch.distributed import device_mesh, fsdp

    for shard in (fsdp.FullyShardedDataParallel, lambda model: fsdp.fully_shard(model)):
        with pytest.raises(UnsupportedOperation, match='only DistributedDataParallel'):
            profile_run(lambda shard: shard(net().cuda()), shard)
    with pytest.raises(UnsupportedOperation, match='no device mesh'):
        profile_run(device_mesh.init_device_mesh, 'cuda', (2,))


def test_a_data_set_saves_its_download_but_no_made_up_features(tmp_path):
    class Features(Dataset):
        def __init__(self):
            (tmp_path / 'download').write_text('data')
            torch.save(net().cuda()(loops.X.cuda()).detach().cpu(), tmp_path / 'features.pt')

    profile_run(Features)
    assert [path.name for path in tmp_path.iterdir()] == ['download']


@pytest.mark.parametrize('in_cache', [False, True])
def test_where_downloads_are_kept_older_files_are_still_safe(tmp_path, monkeypatch, in_cache):
    (tmp_path / 'old').mkdir()
    for name in ('old/best.pt', 'split.txt'):
        (tmp_path / name).write_text('mine')

    def download():
        shutil.rmtree(tmp_path / 'old')
        (tmp_path / 'split.txt').write_text('new')
        assert (tmp_path / 'split.txt').read_text() == 'new'
        os.makedirs(tmp_path / 'new' / 'partial')
        (tmp_path / 'new' / 'partial' / 'images').write_text('data')
        os.rename(tmp_path / 'new' / 'partial', tmp_path / 'whole')

    class Downloaded(Dataset):
        def __init__(self):
            download()

    if in_cache:
        monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    profile_run(lambda: (download() if in_cache else Downloaded(), train_briefly()))
    files = {path.name: path.read_text() for path in tmp_path.rglob('*') if path.is_file()}
    assert files == {'best.pt': 'mine', 'split.txt': 'mine', 'images': 'data'}


def test_a_data_set_finds_what_the_run_has_prepared(tmp_path):
    class Prepared(Dataset):
        def __init__(self):
            assert (tmp_path / 'data' / 'rows').read_text() == 'rows'

    def train():
        (tmp_path / 'data').mkdir()
        (tmp_path / 'data' / 'rows').write_text('rows')
        Prepared()
        train_briefly()

    assert profile_run(train).params


@pytest.mark.parametrize('turn', [0, 7])
def test_a_step_has_all_its_accumulated_passes(turn):
    def train(every):
        model = net().cuda()
        optimizer = adam(model)
        for index in range(1000):
            model(loops.X.cuda()).sum().backward()
            if index % every == turn % every:
                optimizer.step()

    assert profile_run(train, 8).step_flops == 8 * profile_run(train, 1).step_flops


def test_a_tracker_that_the_run_imports_starts_nothing(tmp_path, monkeypatch):
    (tmp_path / 'swanlab.py').write_text('runs = []\ndef init(**settings):\n    runs.append(settings)\n')
    monkeypatch.syspath_prepend(tmp_path)

    def train():
        import swanlab

        with swanlab.init(project='mine') as run:
            train_briefly()
            run.summary['loss'] = 1

    profile_run(train)
    import swanlab

    swanlab.init(project='real')
    assert swanlab.runs == [{'project': 'real'}]


def test_objects_from_outside_are_as_they_were_and_train_alike():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(net(), nn.BatchNorm1d(64))
        optimizer = adam(model)
        epoch(model, optimizer, 'cpu')
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def train(model, optimizer, scheduler, device):
        nn.init.zeros_(model[0][0].weight) if device == 'cuda' else None
        model.to(device)
        for _ in range(2):
            epoch(model, optimizer, device)
            scheduler.step()

    followed, untouched = build(), build()
    assert profile_run(train, *followed, 'cuda').breakdown['optimizer state'] > 0
    torch.testing.assert_close(followed[0][1].weight.grad, untouched[0][1].weight.grad)
    for each in (followed, untouched):
        train(*each, 'cpu')
    torch.testing.assert_close(followed[0].state_dict(), untouched[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize('fails', [False, True])
def test_torch_and_the_process_are_as_they_were(fails):
    def state():
        return (
            *(dict(vars(owner)) for owner in (torch.cuda, nn.Module, DataLoader, torch.optim.Optimizer, os)),
            *(torch.save, torch.Generator, open, 'range' in globals(), dict(os.environ), random.getstate()),
            *(torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
            *(torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()),
        )

    def train():
        torch.manual_seed(1)
        random.seed(1)
        os.environ['SET_BY_THE_RUN'] = '1'
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision('high')
        torch.set_default_device('cuda')
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        assert torch.ones(2).is_cuda
        if fails:
            raise KeyError('mine')

    profile_run(train_briefly)  # which imports what torch loads on first use
    before = state()
    if fails:
        with pytest.raises(KeyError, match='mine'):
            profile_run(train)
    else:
        profile_run(train)
    assert state() == before


def test_a_model_that_outlives_the_run_cannot_be_mistaken_for_a_trained_one():
    kept = queue.SimpleQueue()
    profile_run(lambda: kept.put([train_briefly(), net()]))
    assert [model[2].weight.is_meta for model in kept.get()] == [True, True]


@functools.cache
def cached_teacher():
    return net()


def test_a_model_that_the_run_caches_is_built_again():
    profile_run(lambda: cached_teacher().cuda())
    assert cached_teacher()[2].weight.std() > 0


@pytest.mark.filterwarnings('ignore:.*torch.jit.script')
def test_lazy_scripted_and_compiled_models_cost_what_the_plain_one_does():
    def train(build):
        model = build().cuda()
        epoch(model, adam(model), 'cuda')

    plain = profile_run(train, net)
    scripted = torch.jit.script(net())
    lazy = profile_run(train, lambda: nn.Sequential(nn.LazyLinear(256), *net()[1:]))
    compiled = profile_run(train, lambda: torch.compile(net()))
    for result in (lazy, compiled, profile_run(lambda: train(lambda: scripted))):
        assert (result.params, result.peak_allocated) == (plain.params, plain.peak_allocated)
    assert 'torch.compile' in compiled.notes[0]
    assert scripted(loops.X).device.type == 'cpu'


def test_a_model_built_on_the_meta_device_is_counted_once():
    with torch.device('meta'):
        model = net()
    weights = profile_run(lambda: net().cuda()).peak_allocated
    assert profile_run(lambda: model.cuda()).peak_allocated == weights
    assert profile_run(lambda: model.to_empty(device='cuda')).peak_allocated == weights


def test_a_prefetching_thread_works_and_is_noted():
    def train():
        model = net().cuda()
        optimizer = adam(model)
        ready = queue.Queue()
        threading.Thread(target=lambda: [ready.put(loops.X.pin_memory().cuda()) for _ in range(4)]).start()
        for _ in range(4):
            update(optimizer, model(ready.get(timeout=20)).sum())

    assert 'another thread' in profile_run(train).notes[0]


def test_a_loop_that_cannot_be_cut_is_left_with_a_note(monkeypatch):
    monkeypatch.setattr('retiarii_py.profiler.run.progress._PATIENT_OPERATORS', 0)

    def train():
        model = net().cuda()
        optimizer = adam(model)
        while True:
            update(optimizer, model(loops.X.cuda()).sum())

    assert 'had not validated' in profile_run(train).notes[0]


def over_a_range(step, validate):
    for index in range(9876):
        if index > 100 and index % 500 == 0:
            validate()
        step()


def over_an_enumerated_range(step, validate):
    for count, offset in enumerate(range(0, 10**7, 35), 1):
        assert offset == 35 * (count - 1)
        step()
    validate()


def as_in_the_tutorial(step, validate):
    for index, _ in enumerate(DataLoader(range(10_000))):
        step()
        if index % 2000 == 1999:
            validate()


def without_an_end(step, validate):
    count = 0
    while True:
        if count and not count % 500:
            validate()
        step()
        count += 1


def every_tenth_epoch(step, validate):
    for number in range(25):
        for _ in DataLoader(range(100)):
            step()
        if (number + 1) % 10 == 0:
            validate()


def after_a_small_one(step, validate):
    for _ in range(25):
        for index, _ in enumerate(DataLoader(range(1000))):
            step()
            if index % 100 == 0:
                validate(rows=8)
        validate()


class WithAccumulation:
    def __init__(self, step, validate):
        self.updates = 1
        for index, _ in enumerate(DataLoader(range(10_000))):
            step(updates=(index + 1) % 4 == 0)
            if (index + 1) % 4 == 0:
                self.after_update(validate)

    def after_update(self, validate):
        self.updates += 1
        if self.updates % 500 == 0:
            validate()


@pytest.mark.parametrize(
    'loop',
    [
        over_a_range,
        over_an_enumerated_range,
        as_in_the_tutorial,
        without_an_end,
        every_tenth_epoch,
        after_a_small_one,
        WithAccumulation,
    ],
)
def test_validation_that_comes_every_so_many_steps_is_counted(loop):
    def train():
        model = net().cuda()
        optimizer = adam(model)

        def step(updates=True):
            model(loops.X.cuda()).sum().backward()
            if updates:
                optimizer.step()

        @torch.no_grad()
        def validate(rows=100_000):
            model.eval()(torch.zeros(rows, 16).cuda())
            model.train()

        loop(step, validate)

    result = profile_run(train)
    assert result.peak_part == 'validation' and result.breakdown['optimizer state'] == 8 * result.params
    assert not result.notes


def test_a_loop_without_an_optimizer_reaches_its_validation():
    def train():
        model = net().cuda()
        for _ in range(10**6):
            model(loops.X[:8].cuda()).sum().backward()
            for weight in model.parameters():
                weight.data -= weight.grad
        loops.accuracy(model, 'cuda', 1024)

    result = profile_run(train)
    assert result.peak_by_part['validation'] > result.peak_by_part['training'] and not result.notes


def count_down(denoise):
    for t in reversed(range(1000)):
        denoise(t)


def count_down_with_a_bar(denoise):
    for t in pytest.importorskip('tqdm').tqdm(reversed(range(1000))):
        denoise(t)


def through_a_list(denoise):
    for _, t in enumerate(list(range(1000))[::-1]):
        denoise(t)


def through_a_tensor(denoise):
    for _, t in enumerate(torch.arange(1000).flip(0)):
        denoise(t)


@pytest.mark.parametrize('sample', [count_down, count_down_with_a_bar, through_a_list, through_a_tensor])
def test_a_sampler_is_cut_short_and_its_pictures_are_counted(sample):
    times = []

    def train():
        model = net().cuda()
        update(adam(model), model(loops.X.cuda()).sum())
        pictures = []

        @torch.no_grad()
        def denoise(t):
            times.append(int(t))
            pictures.append(model(loops.X.cuda()))

        sample(denoise)

    result = profile_run(train)
    assert times[:2] == [999, 998] and times[-1] == 0 and len(times) < 10
    assert result.peak_part == 'validation' and 250 * MiB < result.peak_allocated < 275 * MiB


def over_split(step):
    for x in loops.X.split(10):
        step(x)


def over_torch_split(step):
    for x in torch.split(loops.X, 10):
        step(x)


def over_chunks(step):
    for x in loops.X[:-20].chunk(101):
        step(x)


def over_a_list_of_batches(step):
    for _, (x, _) in enumerate(list(zip(loops.X.split(10), loops.Y.split(10), strict=True))):
        step(x)


def over_uneven_pieces(step):
    for x in loops.X.split([10] * 30 + [524] + [10] * 20):
        step(x)


@pytest.mark.parametrize('loop', [over_split, over_torch_split, over_chunks, over_a_list_of_batches])
def test_a_loop_over_pieces_of_a_tensor_is_cut_short_if_they_are_alike(loop):
    rows = []

    def train():
        model = nn.Linear(16, 4).cuda()
        optimizer = adam(model)

        def step(x):
            rows.append(len(x))
            update(optimizer, model(x.cuda()).sum())

        loop(step)

    profile_run(train)
    assert len(rows) < 10 and (rows[0], rows[-1]) == (10, 4)


def test_uneven_pieces_are_all_followed():
    rows = []

    def evaluate():
        model = train_briefly().eval().requires_grad_(False)
        over_uneven_pieces(lambda x: rows.append(len(model(x.cuda()))))

    profile_run(evaluate)
    assert len(rows) == 51


class UsesBuiltins(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        for position, layer in enumerate(self.layers):
            for _ in range(2):
                x = layer(reversed(x)) * position
        return x


@pytest.mark.filterwarnings('ignore:.*torch.jit')
def test_a_module_that_is_scripted_in_the_run_may_use_the_replaced_builtins():
    def train(prepare):
        model = prepare(UsesBuiltins().cuda())
        for _ in range(1000):
            model(loops.X.cuda()).sum().backward()

    assert profile_run(train, torch.jit.script).params == profile_run(train, lambda model: model).params == 544


def test_an_action_can_be_drawn_from_a_models_probabilities():
    actions = []

    def play():
        policy = train_briefly()(loops.X[0].cuda()).softmax(0)
        actions.append(numpy.random.choice(64, p=policy.detach().cpu().numpy()))

    profile_run(play)
    assert actions[0] in range(64)


def test_an_export_to_onnx_is_passed_over(tmp_path):
    def train():
        torch.onnx.export(net().cuda().eval(), (loops.X.cuda(),), tmp_path / 'model.onnx')
        train_briefly()

    assert profile_run(train).peak_allocated == profile_run(train_briefly).peak_allocated
    assert not os.listdir(tmp_path)


def test_data_parallel_over_several_gpus_says_that_the_batch_is_not_split():
    def train(device_ids):
        model = nn.DataParallel(net(), device_ids=device_ids).cuda()
        update(adam(model), model(loops.X).sum())

    assert not profile_run(train, [0]).notes
    assert 'whole of each batch' in profile_run(train, [0, 1]).notes[0]


def test_ragged_batches_over_a_range_are_sampled():
    def train(lengths):
        model = net().cuda()
        optimizer = adam(model)
        for index in range(10**6):
            update(optimizer, model(torch.zeros(lengths[min(index, len(lengths) - 1)], 16, device='cuda')).sum())

    ragged = profile_run(train, [*range(8, 28), 50_000, 8])
    assert ragged.peak_allocated == pytest.approx(profile_run(train, [50_000]).peak_allocated, rel=0.01)
    assert any('differ in size' in note for note in ragged.notes)


def test_a_spawned_rank_is_counted_with_its_buckets():
    def rank(number, ranks):
        torch.distributed.init_process_group('nccl', rank=number, world_size=ranks)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(net(), nn.BatchNorm1d(64))).to(number)
        model = nn.parallel.DistributedDataParallel(model, device_ids=[number])
        optimizer = adam(model)
        sampler = torch.utils.data.DistributedSampler(DATA)
        assert len(sampler) == len(DATA) // ranks and torch.distributed.is_initialized()
        for x, _ in DataLoader(DATA, 8, sampler=sampler):
            with model.no_sync():
                loss = model(x).sum()
            torch.distributed.all_reduce(loss.detach())
            update(optimizer, loss)
        gathered = torch.empty(ranks, dtype=torch.long, device='cuda')
        torch.distributed.all_gather_into_tensor(gathered, torch.tensor([7]).cuda())
        assert gathered.tolist() == [7] * ranks
        torch.distributed.destroy_process_group()

    result = profile_run(lambda: torch.multiprocessing.spawn(rank, (4,), 4))
    assert result.breakdown['gradients'] == pytest.approx(8 * result.params, rel=0.01)
    assert 'one of 4 ranks' in result.notes[0] and not any('failed' in note for note in result.notes)
    assert not torch.distributed.is_initialized() and 'RANK' not in os.environ


@pytest.mark.filterwarnings("ignore:You've set static_graph")
def test_an_average_of_a_wrapped_model_has_its_own_weights_and_buckets():
    def train():
        torch.distributed.init_process_group('nccl', rank=0, world_size=2)
        model = nn.parallel.DistributedDataParallel(net().cuda())
        model._set_static_graph()
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = adam(model)
        for _ in range(100):
            update(optimizer, model(loops.X.to(model.device)).sum())
            average.update_parameters(model)

    result = profile_run(train)
    assert result.breakdown['weights'] == pytest.approx(2 * 4 * result.params, rel=0.01)
    assert result.breakdown['gradients'] == pytest.approx(3 * 4 * result.params, rel=0.05)


def test_a_profiler_builds_a_data_set_once():
    built = []

    class Slow(Dataset):
        def __init__(self, split, transform):
            built.append(split)
            self.rows = DATA

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    def train(width):
        model = net(width).cuda()
        optimizer = adam(model)
        for split in ('train', 'more'):
            for x, y in DataLoader(Slow(split, [lambda x: x]), 32, num_workers=2, pin_memory=True):
                update(optimizer, F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda()))

    profiler = RunProfiler()
    assert profiler.follow(train, 32).params < profiler.follow(train, 64).params
    assert built == ['train', 'more']


def test_errors_name_their_cause():
    with pytest.raises(UnsupportedOperation, match='put nothing on the GPU'):
        profile_run(loops.plain, 'cpu')
    with pytest.raises(TypeError, match='takes the function that trains'):
        profile_run(net())
    with pytest.raises(ValueError, match='unknown gpu'):
        RunProfiler(gpu='A1000000')
    with pytest.raises(RuntimeError, match='reduction dim|cannot be multiplied') as caught:
        profile_run(lambda: train_briefly()(torch.ones(2, 3).cuda()))
    assert not isinstance(caught.value, UnsupportedOperation)

    def demands_a_low_loss():
        assert train_briefly()(loops.X.cuda()).mean().item() < 0.5

    with pytest.raises(UnsupportedOperation, match='made-up numbers.*AssertionError'):
        profile_run(demands_a_low_loss)


def test_a_step_in_eval_mode_does_not_include_the_validation_before_it():
    def train(training):
        model = loops.net().cuda()
        optimizer = loops.adam(model)
        for _ in range(100):
            model.train(training)
            for x, _ in loops.batches('cuda'):
                loops.update(optimizer, model(x).sum())
            loops.accuracy(model, 'cuda', 512)

    frozen, usual = profile_run(train, False), profile_run(train, True)
    assert (frozen.flops, frozen.step_flops) == (usual.flops, usual.step_flops)


def test_a_part_that_is_also_called_by_itself_counts_its_shared_weights_once():
    def train():
        model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)).cuda()
        model[1].weight = model[0].weight
        optimizer = loops.adam(model)
        for x, _ in loops.batches('cuda'):
            loops.update(optimizer, model(x).sum() + model[1](x).sum())

    assert profile_run(train).params == 16 * 16


def test_reading_a_normalized_weight_is_no_validation():
    def train():
        model = loops.net().cuda()
        for position in range(0, 6, 2):
            with torch.no_grad():
                nn.utils.parametrizations.weight_norm(model[position]).weight.norm()
        loops.epoch(model, loops.adam(model), 'cuda')

    assert set(profile_run(train).peak_by_part) == {'setup', 'training'}
