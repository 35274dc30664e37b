"""Fine-tune a small pretrained encoder with LoRA, under a memory limit. Needs transformers, accelerate and peft."""

import itertools

import peft
import transformers

from retiarii_py import RetiariiExeConfig, RetiariiExperiment, model_wrapper, nn
from retiarii_py.evaluator import HuggingFace
from retiarii_py.profiler import RunProfiler

NAME = 'sentence-transformers/all-MiniLM-L6-v2'
TARGETS = {'query and value': ['query', 'value'], 'all': ['query', 'key', 'value', 'dense']}
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def reviews(subjects, bad, good):
    """A toy data set. Put your own here."""
    return [
        {**tokenizer(f'The {subject} was {word}.'), 'labels': int(word in good)}
        for subject, word in itertools.product(subjects, bad + good)
    ]


@model_wrapper
def classifier():
    layers = nn.ModelParameterChoice([2, 4, 6], label='layers')
    base = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_hidden_layers=layers)
    lora = peft.LoraConfig(
        task_type='SEQ_CLS',
        r=nn.ModelParameterChoice([2, 8, 32], label='rank'),
        target_modules=TARGETS[nn.ModelParameterChoice(list(TARGETS), label='targets')],
    )
    return peft.get_peft_model(base, lora)


def make_trainer(model_cls, batch_size, lr):
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        num_train_epochs=3,
        eval_strategy='epoch',
        save_strategy='no',
        report_to='none',
    )
    return transformers.Trainer(
        model_init=model_cls,
        args=arguments,
        train_dataset=reviews(
            ['film', 'food', 'hotel', 'book'], ['awful', 'dull', 'poor', 'bad'], ['great', 'fine', 'superb', 'good']
        ),
        eval_dataset=reviews(['concert', 'service'], ['terrible', 'boring'], ['excellent', 'wonderful']),
        processing_class=tokenizer,
    )


evaluator = HuggingFace(
    make_trainer,
    metric='loss',
    batch_size=nn.ValueChoice([8, 16], label='batch_size'),
    lr=nn.ValueRange(1e-4, 1e-2, log=True, label='lr'),
)
config = RetiariiExeConfig('local', max_trial_number=3, memory_limit='1GiB')
config.profiler = RunProfiler(gpu='T4')

exp = RetiariiExperiment(classifier, evaluator)
exp.run(config)

[best] = exp.export_top_models(formatter='instance')
best.save_pretrained(exp.directory / 'adapter')
print('The best adapter is in', exp.directory / 'adapter')
