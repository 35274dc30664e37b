"""Other people's trainers, followed through their real code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retiarii_py.profiler import profile_run

MiB = 1 << 20
WEIGHTS = (1025 * 2048 + 2049 * 8) * 4


def net():
    return nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 8))


def loader(batch_size, batches=1000):
    rows = batch_size * batches
    data = TensorDataset(torch.zeros(1, 1024).expand(rows, -1), torch.zeros(1, dtype=torch.long).expand(rows))
    return DataLoader(data, batch_size)


def module_of(package):
    class Module(package.LightningModule):
        def __init__(self, keeps_outputs=False):
            super().__init__()
            self.model = net()
            self.outputs = [] if keeps_outputs else None

        def on_train_start(self):
            self.scale = torch.ones((), device=self.device)

        def training_step(self, batch, index):
            self.log('rate', self.trainer.optimizers[0].param_groups[0]['lr'])
            logits = self.model(batch[0])
            if self.outputs is not None:
                self.outputs.append(logits.detach().repeat(1, 64))
            return F.cross_entropy(logits, batch[1]) * self.scale

        def validation_step(self, batch, index):
            self.log('val_acc', (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Module


@pytest.mark.parametrize('name', ['pytorch_lightning', 'lightning.pytorch'])
def test_lightning_runs_its_hooks_validates_and_writes_nothing(name, tmp_path):
    package = pytest.importorskip(name)

    def train(validation_batch, **arguments):
        trainer = package.Trainer(max_epochs=100, default_root_dir=tmp_path, **arguments)
        trainer.fit(module_of(package)(), loader(8), loader(validation_batch, 50))

    small = profile_run(train, 8)
    assert small.peak_part == 'training' and small.breakdown['optimizer state'] == 2 * WEIGHTS and not small.notes
    large = profile_run(train, 2048, precision='16-mixed', accumulate_grad_batches=4, gradient_clip_val=1)
    assert large.peak_part == 'validation' and "self.log('val_acc'" in large.peak_line
    assert large.breakdown['gradients'] == WEIGHTS  # Lightning clears them only before the next backward pass
    assert large.step_flops == 4 * small.step_flops
    two = profile_run(train, 8, devices=2, strategy='ddp')
    assert two.breakdown['gradients'] == 2 * WEIGHTS and 'one of 2 ranks' in two.notes[0]
    assert not list(tmp_path.iterdir())


def test_lightning_overwrites_no_checkpoint_in_a_bucket(tmp_path):
    package = pytest.importorskip('pytorch_lightning')
    bucket = pytest.importorskip('fsspec').filesystem('memory')
    folder = f'memory://{tmp_path.name}'
    bucket.pipe(f'{folder}/best.ckpt', b'mine')

    def train():
        saver = package.callbacks.ModelCheckpoint(folder, 'best', every_n_train_steps=1, enable_version_counter=False)
        trainer = package.Trainer(max_epochs=2, default_root_dir=tmp_path, callbacks=[saver])
        trainer.fit(module_of(package)(), loader(8), loader(8))

    assert not profile_run(train).notes
    assert list(bucket.cat(f'{folder}/*').values()) == [b'mine']


def test_a_trainer_from_before_the_run_is_unused_afterwards(tmp_path):
    package = pytest.importorskip('pytorch_lightning')
    stopping = package.callbacks.EarlyStopping('val_acc')
    trainer = package.Trainer(max_epochs=3, default_root_dir=tmp_path, callbacks=[stopping])
    module = module_of(package)(keeps_outputs=True)
    result = profile_run(trainer.fit, module, loader(8), loader(8))
    assert result.breakdown['activations'] == pytest.approx(1000 * 8 * 512 * 4, rel=0.02)
    assert (trainer.global_step, trainer.strategy.root_device.type, stopping.best_score.isinf()) == (0, 'cpu', True)
    assert module.outputs == [] and module.device.type == 'cpu' and not module.model[0].weight.is_meta


def test_a_lightning_evaluator_is_scored_through_its_trainer(make_config):
    package = pytest.importorskip('pytorch_lightning')
    from retiarii_py import RetiariiExperiment
    from retiarii_py.evaluator import Classification
    from tests.lightning.parts import Net, loaders, points

    def cost(**arguments):
        experiment = RetiariiExperiment(Net(), Classification(max_epochs=5, **loaders() | arguments))
        experiment.run(make_config(memory_limit='1MiB'))
        return max(trial.cost.peak_allocated for trial in experiment.trials)

    plain = cost()
    assert cost(val_dataloaders=DataLoader(points(4096), 4096)) > plain + 15 * MiB
    if hasattr(package.callbacks, 'WeightAveraging'):  # from Lightning 2.6
        assert cost(callbacks=[package.callbacks.WeightAveraging()]) > plain + 512 * 8 * 4


def test_the_trainer_of_transformers_with_pretrained_weights(tmp_path, monkeypatch):
    transformers = pytest.importorskip('transformers')
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    pytest.importorskip('accelerate')
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=1000, n_positions=64)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / 'pretrained')
    rows = [{'input_ids': torch.arange(64), 'labels': torch.arange(64)}] * 10_000

    def train():
        arguments = transformers.TrainingArguments(
            tmp_path / 'out', eval_strategy='epoch', per_device_eval_batch_size=64, bf16=True, save_steps=1
        )
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / 'pretrained')
        transformers.Trainer(loaded, arguments, train_dataset=rows, eval_dataset=rows).train()

    result = profile_run(train, gpu='A100')
    assert result.params == model.num_parameters() and result.peak_part == 'validation'
    assert result.breakdown['optimizer state'] == pytest.approx(8 * result.params, rel=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ['pretrained']
    assert (transformers.TrainingArguments(tmp_path / 'out').device.type == 'cuda') == torch.cuda.is_available()


def test_the_predictions_that_transformers_gathers_are_counted_and_its_tokenizer_is_not_saved(tmp_path):
    transformers = pytest.importorskip('transformers')
    tokenizers = pytest.importorskip('tokenizers')
    pytest.importorskip('accelerate')
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8192, n_positions=64, use_cache=False)
    rows = [{'input_ids': torch.arange(64), 'labels': torch.arange(64)}] * 800
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))

    def train():
        tokenizer.save_pretrained(tmp_path)
        arguments = transformers.TrainingArguments(tmp_path, eval_strategy='epoch', gradient_accumulation_steps=4)
        model = transformers.GPT2LMHeadModel(config)
        transformers.Trainer(model, arguments, None, rows, rows, compute_metrics=lambda _: {}).train()

    result = profile_run(train)
    assert result.peak_allocated == pytest.approx(2 * 800 * 64 * 8192 * 4, rel=0.05)  # the logits, and a longer copy
    assert not list(tmp_path.iterdir())


def test_accelerate():
    accelerate = pytest.importorskip('accelerate')

    def train():
        accelerator = accelerate.Accelerator(mixed_precision='fp16', gradient_accumulation_steps=4)
        model = net()
        model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader(8))
        for x, y in batches:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()

    before = dict(accelerate.PartialState._shared_state)
    result = profile_run(train)
    assert result.breakdown['optimizer state'] == 2 * WEIGHTS
    assert accelerate.PartialState._shared_state == before
