"""Tiny transformers models under our `Trainer`, for one process or for each of two."""

import json

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig, TrainingArguments
from transformers import default_data_collator as collated

import tiercache
from tiercache_adapters.huggingface import Trainer

VOCABULARY = 100


def write_rows(path, numbers=range(40)):
    """A row's first token is its number. Rows have one to five tokens that count toward the loss."""
    with open(path, "w") as file:
        for number in numbers:
            ids = [number, *((7 * number + n * n) % VOCABULARY for n in range(5))]
            labels = [-100] * (1 + number % 5) + ids[1 + number % 5 :]
            print(json.dumps({"number": number, "input_ids": ids, "labels": labels}), file=file)
    return path


def numbered(url, size):
    return tiercache.dataset(url).select(range(size))


def tiny_model(kind=AutoModelForCausalLM, **options):
    """Return a model whose `calls` has the keywords of each call of it."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind.from_config(
        LlamaConfig(vocab_size=VOCABULARY, **sizes, initializer_range=0.5, pad_token_id=99, **options)
    )
    model.calls = []
    model.register_forward_pre_hook(lambda _, __, inputs: model.calls.append(inputs), with_kwargs=True)
    return model


def arguments(folder, **options):
    each = 4 if dist.is_initialized() else 8
    usual = {
        "per_device_train_batch_size": each,
        "per_device_eval_batch_size": each,
        "use_cpu": True,
        "ddp_backend": "gloo" if dist.is_initialized() else None,
        "report_to": [],
        "disable_tqdm": True,
    }
    return TrainingArguments(str(folder), **usual | options)


def with_noise(samples):
    """A collator that draws from torch's global generator, as those for masked language models do."""
    batch = collated(samples)
    batch["input_ids"][:, -1] = torch.randint(VOCABULARY, (len(samples),))
    return batch


def trained(data, folder, checkpoint=None, strict=True, **options):
    model = tiny_model(attention_dropout=0.1)
    usual = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1, "logging_steps": 1}
    trainer = Trainer(model, arguments(folder, **usual | options), with_noise, data)
    trainer.train(checkpoint and str(checkpoint), strict=strict)
    return {
        "seen": [call["input_ids"][(call["labels"] >= 0).any(1), 0].tolist() for call in model.calls],
        "sizes": [len(call["input_ids"]) for call in model.calls],
        "weights": model.lm_head.weight.flatten().tolist(),
        "logs": trainer.state.log_history,
        "steps": trainer.state.global_step,
    }


def evaluated(data, folder):
    def metrics(result):
        return {"numbers": result.inputs[:, 0].tolist(), "rows": [len(result.predictions), len(result.label_ids)]}

    options = arguments(folder, include_for_metrics=["inputs"], dataloader_drop_last=True)
    trainer = Trainer(tiny_model(), options, eval_dataset={"a": data}, compute_metrics=metrics)
    results = trainer.evaluate(), trainer.evaluate()
    first, second = ({name: result[f"eval_a_{name}"] for name in ("loss", "numbers", "rows")} for result in results)
    assert first == second
    return first


def with_label(sample):
    return {"input_ids": sample["input_ids"], "label": sample["number"] % 2}


def classified(data, folder, **options):
    model = tiny_model(AutoModelForSequenceClassification)
    model.accepts_loss_kwargs = False
    result = Trainer(model, arguments(folder, **options), loader_options={"transform": with_label}).predict(data)
    return {"logits": result.predictions.tolist(), "loss": result.metrics["test_loss"]}
