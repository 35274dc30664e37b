"""`profile_run` on plain training scripts, against what those scripts measured on real GPUs.

    python benchmarks/run_accuracy.py [--data DIR] [--short] [SOURCE ...]

DIR has a folder for each source, whose README gives its protocol. Needs transformers, peft and torchvision,
and litgpt for `llm-litgpt`.
"""

from __future__ import annotations

import argparse
import csv
import importlib.util
import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import llm_scripts
import memory_accuracy
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from retiarii_py.profiler import profile_run

DATA = Path(__file__).resolve().parents[2] / 'shared' / 'data'
Row = dict[str, str]
Errors = Iterator[tuple[str, dict[str, float]]]


def read(path: Path, short: bool) -> list[Row]:
    """The rows of a table, or every fifth."""
    with path.open(newline='') as file:
        return list(csv.DictReader(file))[:: 5 if short else 1]


def peaks() -> dict[str, int]:
    """What a script reads at its end."""
    return {'allocated': torch.cuda.max_memory_allocated(), 'reserved': torch.cuda.max_memory_reserved()}


def errors_of(script, row: Row, *args: object, gpu: str) -> dict[str, float]:
    """The relative errors of the peaks that `script` reads, by the row's columns."""
    found: dict[str, int] = {}
    profile_run(lambda: found.update(script(row, *args)), gpu=gpu)
    columns = {'allocated': 'peak_alloc', 'reserved': 'peak_reserved'}
    return {counter: found[counter] / int(row[column]) - 1 for counter, column in columns.items()}


def expanded_attention(module, query, key, value, attention_mask, scaling=None, **_):
    """The memory-efficient kernel, which is given a key and a value for each head."""
    key = key.repeat_interleave(module.num_key_value_groups, 1)
    value = value.repeat_interleave(module.num_key_value_groups, 1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def tune_with_lora(row: Row, config: dict[str, object]) -> dict[str, int]:
    """The script of `t4-lora`."""
    import peft
    import transformers

    transformers.AttentionInterface.register('expanded', expanded_attention)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config, use_cache=False),
        dtype=torch.float16,
        attn_implementation='eager' if row['attention'] == 'eager' else 'expanded',
    ).cuda()
    model.gradient_checkpointing_enable({'use_reentrant': False})
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=['q_proj', 'k_proj', 'v_proj', 'o_proj']))
    optimizer = torch.optim.AdamW([weight for weight in model.train().parameters() if weight.requires_grad])
    tokens = torch.randint(config['vocab_size'], (int(row['batch']), int(row['seq'])), device='cuda')

    def step() -> None:
        optimizer.zero_grad()
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()

    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return peaks()


def t4_lora(data: Path, short: bool) -> Errors:
    """LoRA with checkpointing on a T4."""
    models = json.loads((data / 't4-lora' / 'models.json').read_text())
    for row in read(data / 't4-lora' / 'peaks.csv', short):
        errors = errors_of(tune_with_lora, row, models[row['model']]['config'], gpu='T4')
        errors['allocated, by fitcheck'] = float(row['fitcheck_error_pct']) / 100
        yield f'{row["model"]} {row["batch"]}x{row["seq"]} {row["attention"]}', errors


def train_twice(row: Row) -> dict[str, int]:
    """The script of `l40s` and `blackwell-laptop`, where the optimizer's state exists from a smaller batch."""
    name = row['model']
    axis = int(row['axis'])
    amp = row['amp'] == '1'
    model = memory_accuracy.build(name).cuda().train()
    if row['optimizer'] == 'sgd':
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(enabled=amp)

    def step(batch: int) -> None:
        if name in memory_accuracy.LANGUAGE_MODELS:
            tokens, mask = (torch.ones(batch, axis, dtype=torch.long, device='cuda') for _ in range(2))
            labels = tokens.new_ones(batch if 'albert' in name else (batch, axis))
            with torch.autocast('cuda', enabled=amp):
                loss = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
        else:
            is_dense = name.startswith('fcn')
            images = torch.randn(batch, 3, axis, axis, device='cuda')
            labels = torch.zeros((batch, axis, axis) if is_dense else batch, dtype=torch.long, device='cuda')
            with torch.autocast('cuda', enabled=amp):
                loss = F.cross_entropy(model(images)['out'] if is_dense else model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(min(2, int(row['batch'])))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step(int(row['batch']))
    step(int(row['batch']))
    return peaks()


def peakcast(folder: Path, gpu: str, short: bool) -> Errors:
    """torchvision and Hugging Face models."""
    for row in read(folder / 'peaks.csv', short):
        yield f'{row["model"]} x{row["batch"]} amp={row["amp"]}', errors_of(train_twice, row, gpu=gpu)


def accumulate_in_layer(layer: str, size: int) -> None:
    """The scripts of `llm-memory/layers.csv`, which never clear their gradients."""
    half = {'dtype': torch.bfloat16, 'device': 'cuda'}
    if layer == 'swiglu':
        gate, up, down = (nn.Linear(*shape, False, **half) for shape in [(4096, 11008)] * 2 + [(11008, 4096)])
        x = torch.randn(4, size, 4096, requires_grad=True, **half)
    elif layer == 'linear_cross_entropy':
        head, _unused = (nn.Linear(4096, 128256, False, **half) for _ in range(2))
        x = torch.randn(size, 4096, requires_grad=True, **half)
    else:
        head = nn.Identity()
        x = torch.randn(16384, size, requires_grad=True, device='cuda')

    def step() -> None:
        if layer == 'swiglu':
            y = down(F.silu(gate(x)) * up(x))
            y.backward(torch.randn_like(y), retain_graph=True)
        else:
            F.cross_entropy(head(x), x.new_zeros(len(x), dtype=torch.long)).backward()

    for _ in range(10):
        step()


def layers(data: Path, short: bool) -> Errors:
    """Single layers of language models on an A100."""
    for row in read(data / 'llm-memory' / 'layers.csv', short):
        result = profile_run(accumulate_in_layer, row['layer'], int(row['size']), gpu='A100')
        yield (
            f'{row["layer"]} {row["size"]}',
            {'allocated': result.peak_allocated / 2**20 / float(row['peak_alloc_mib']) - 1},
        )


def gpt2(data: Path, short: bool) -> Errors:
    """GPT-2 on an A100. Rows 1, 2 and 4 differ from the one before them in nothing that the script has."""
    for row in read(data / 'llm-memory' / 'gpt2_a100.csv', short):
        if row['step'] not in ('1', '2', '4'):
            result = profile_run(llm_scripts.train_gpt2, int(row['step']), gpu='A100')
            yield row['change'], {'reserved': result.peak_reserved / 2**30 / float(row['reserved_gib']) - 1}


def litgpt(data: Path, short: bool) -> Errors:
    """Fine-tuning on an A10G, but for the rows that ran out of memory, or that the README says cannot be right."""
    for row in read(data / 'llm-memory' / 'litgpt.csv', short):
        if row['peak_alloc_gb'] != 'OOM' and row['config'] != 'phi-3/full.yaml':
            result = profile_run(llm_scripts.tune_with_litgpt, row, gpu='A10G')
            yield row['config'], {'allocated': result.peak_allocated / 1e9 / float(row['peak_alloc_gb']) - 1}


def peft_methods(data: Path, short: bool) -> Errors:
    """Llama 3.2 on an L40S. The measurement includes generation and batches of many lengths."""
    for row in read(data / 'llm-memory' / 'peft.csv', short):
        result = profile_run(llm_scripts.tune_with_peft, row, gpu='L40S')
        yield row['run'], {'reserved': result.peak_reserved / int(row['peak_reserved']) - 1}


SOURCES = {
    't4-lora': t4_lora,
    'llm-layers': layers,
    'llm-gpt2': gpt2,
    'llm-litgpt': litgpt,
    'llm-peft': peft_methods,
    'blackwell-laptop': lambda data, short: peakcast(data / 'blackwell-laptop', 'sm_120', short),
    'l40s': lambda data, short: peakcast(data / 'l40s', 'L40S', short),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('sources', nargs='*', metavar='SOURCE', help=f'of {", ".join(SOURCES)}; by default all')
    parser.add_argument('--data', type=Path, default=DATA)
    parser.add_argument('--short', action='store_true', help='every fifth row')
    args = parser.parse_args()
    os.environ['HF_HUB_OFFLINE'] = '1'
    for source in args.sources or SOURCES:
        if source == 'llm-litgpt' and importlib.util.find_spec('litgpt') is None:
            print(f'{source} is left out: litgpt is not installed')
            continue
        by_counter: dict[str, list[float]] = {}
        for case, errors in SOURCES[source](args.data, args.short):
            print(f'  {case:40}', *(f'{counter} {error:+7.2%}' for counter, error in errors.items()), flush=True)
            for counter, error in errors.items():
                by_counter.setdefault(counter, []).append(abs(error))
        for counter, sizes in by_counter.items():
            print(
                f'{source}, {len(sizes)} rows, {counter}: median {statistics.median(sizes):.2%}, worst {max(sizes):.2%}'
            )


if __name__ == '__main__':
    main()
