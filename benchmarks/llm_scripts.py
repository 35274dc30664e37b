"""The whole runs of `llm-memory`, rebuilt from what their sources say, for `run_accuracy.py`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

Row = dict[str, str]

WIDTH = 768
HEADS = 12
LENGTH = 1024
VOCABULARY = 50257
LLAMA_3B = {
    'vocab_size': 128256,
    'hidden_size': 3072,
    'intermediate_size': 8192,
    'num_hidden_layers': 28,
    'num_attention_heads': 24,
    'num_key_value_heads': 8,
    'tie_word_embeddings': True,
}


class WrittenNorm(nn.LayerNorm):
    """In elementary operations."""

    def forward(self, x):
        centered = x - x.mean(-1, keepdim=True)
        return self.weight * (centered / (x.var(-1, keepdim=True, correction=0) + self.eps).sqrt()) + self.bias


class WrittenGelu(nn.Module):
    """In elementary operations."""

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))


class Attention(nn.Module):
    """Causal, with dropout."""

    def __init__(self, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, size * WIDTH, False) for size in ([3] if is_fused else [1] * 3))
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.inputs[0](x).chunk(3, -1) if self.is_fused else [layer(x) for layer in self.inputs]
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1 * self.training, is_causal=True)
        else:
            scores = query @ key.mT
            scores.masked_fill_(torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1), -torch.inf)
            mixed = F.dropout((scores / 8).softmax(-1), 0.1, self.training) @ value
        return self.output(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Pre-norm."""

    def __init__(self, norm: type, activation: nn.Module, is_fused: bool) -> None:
        super().__init__()
        self.attend = nn.Sequential(norm(WIDTH), Attention(is_fused), nn.Dropout(0.1))
        layers = [nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH)]
        self.mix = nn.Sequential(norm(WIDTH), *layers, nn.Dropout(0.1))

    def forward(self, x):
        x = x + self.attend(x)
        return x + self.mix(x)


def train_gpt2(changes: int) -> None:
    """The script of `gpt2_a100.csv`, with the first so many of its changes."""
    norm = nn.LayerNorm if changes >= 6 else WrittenNorm
    activation = nn.GELU('tanh') if changes >= 6 else WrittenGelu()
    blocks = [Block(norm, activation, is_fused=changes >= 7) for _ in range(12)]
    model = nn.ModuleDict(
        {
            'tokens': nn.Embedding(VOCABULARY, WIDTH),
            'positions': nn.Embedding(LENGTH, WIDTH),
            'body': nn.Sequential(nn.Dropout(0.1), *blocks, norm(WIDTH), nn.Linear(WIDTH, VOCABULARY, False)),
        }
    ).to('cuda', torch.bfloat16 if changes >= 5 else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=changes >= 3 or None)

    def loss():
        tokens = torch.randint(VOCABULARY, (8, LENGTH)).cuda()
        logits = model.body(model.tokens(tokens) + model.positions(torch.arange(LENGTH, device='cuda')))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    for step in range(1000):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if step % 10 == 0:
            with torch.no_grad():
                model.eval()
                loss().item()
            model.train()


def tune_with_litgpt(row: Row) -> None:
    """The script of `litgpt.csv`, with every batch at the longest length."""
    import litgpt.lora
    from litgpt.utils import chunked_cross_entropy

    name = row['model'].rpartition('/')[2].replace('v0.2', 'v0.1')
    name = 'tiny-llama-1.1b' if name.startswith('TinyLlama') else name
    torch.set_default_dtype(torch.bfloat16)
    with torch.device('cuda'):
        if row['lora_rank']:
            options = {f'lora_{target}': True for target in row['lora_targets'].split()}
            options.update(lora_r=int(row['lora_rank']), lora_dropout=float(row['lora_dropout']))
            model = litgpt.lora.GPT(litgpt.lora.Config.from_name(name, **options))
            litgpt.lora.mark_only_lora_as_trainable(model)
        else:
            model = litgpt.GPT.from_name(name)
    model.max_seq_length = int(row['max_seq'])
    model.to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 1000):
        tokens = torch.randint(1000, (int(row['micro_batch']), model.max_seq_length)).cuda()
        if row['lora_rank']:
            logits = model(tokens, lm_head_chunk_size=128)
            logits[-1] = logits[-1][:, :-1]
        else:
            logits = model(tokens)[:, :-1]
        chunked_cross_entropy(logits, tokens[:, 1:]).backward()
        if step % 2 == 0:  # any accumulation needs the same memory
            optimizer.step()
            optimizer.zero_grad()


def tune_with_peft(row: Row) -> None:
    """The training of `peft.csv`, with every batch at the longest length."""
    import peft
    import transformers

    config = transformers.LlamaConfig(**LLAMA_3B)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    targets = row['targets'].split()
    if row['method'] == 'LORA':
        adapter = peft.LoraConfig(r=int(row['rank']), target_modules=targets, use_dora=row['dora'] == '1')
    elif row['method'] == 'IA3':
        adapter = peft.IA3Config(target_modules=targets, feedforward_modules=['down_proj'])
    else:
        adapter = peft.LNTuningConfig(target_modules=targets)
    model = model if row['method'] == 'FULL' else peft.get_peft_model(model, adapter)
    optimizer = torch.optim.AdamW(model.train().parameters())
    for _ in range(5000):
        tokens = torch.randint(1000, (4, 768)).cuda()
        optimizer.zero_grad()
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
