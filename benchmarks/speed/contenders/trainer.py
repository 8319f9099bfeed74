"""transformers' Trainer and TRL's SFTTrainer, in one process with a thread for each worker's core."""

import tempfile
from functools import partial

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.speed import plain
from benchmarks.speed.work import (
    CHAT_MODEL,
    DISTILBERT,
    LORA_LR,
    TUNE_LR,
    WHOLE_BATCH,
    WORKERS,
    Entry,
    measure,
)

# Capped to AVX2, torch would only imitate bf16.
_HAS_BF16 = plain.HAS_BF16 and torch.backends.cpu.get_cpu_capability() != "AVX2"
_SAVED = tempfile.TemporaryDirectory()
# In two passes, each of which needs less padding than the whole batch would.
_LORA_SETTINGS = {
    "output_dir": _SAVED.name,
    "num_train_epochs": 1,
    "per_device_train_batch_size": WHOLE_BATCH // 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": LORA_LR,
    "train_sampling_strategy": "group_by_length",
    "use_cpu": True,
    # TRL turns it on, which only saves memory.
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}


def trained(trainer):
    trainer.train()
    trainer.save_model(_SAVED.name)
    return trainer.model


def tune(rows, bf16=False):
    return trained(plain.make_trainer(rows, DISTILBERT, WHOLE_BATCH, 1, TUNE_LR, bf16))


def with_adapter(bf16):
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))


def lora_with_trainer(rows, bf16=False):
    collate = transformers.DataCollatorForSeq2Seq(plain.tokenizer_of(CHAT_MODEL))
    arguments = transformers.TrainingArguments(**_LORA_SETTINGS, bf16=bf16)
    return trained(
        transformers.Trainer(with_adapter(bf16), arguments, collate, list(plain.answer_examples(rows)))
    )


def lora_with_trl(rows, bf16=False):
    pairs = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    data = {
        "train_dataset": datasets.Dataset.from_list(pairs),
        "processing_class": plain.tokenizer_of(CHAT_MODEL),
    }
    return trained(trl.SFTTrainer(with_adapter(bf16), trl.SFTConfig(**_LORA_SETTINGS, bf16=bf16), **data))


if __name__ == "__main__":
    torch.set_num_threads(WORKERS)
    judge = partial(plain.classify, tokenizer_name=DISTILBERT)
    measure(
        [
            Entry("Trainer", "train", lambda rows: trained(plain.make_trainer(rows)), plain.classify),
            *(
                Entry(f"{name}, {'bf16' if bf16 else 'fp32'}", work, partial(run, bf16=bf16), its_judge)
                for name, work, run, its_judge, choices in (
                    ("Trainer", "tune", tune, judge, (False, True)[: 1 + _HAS_BF16]),
                    # The chat model is stored in bf16, so Sparkloom too uses that where the CPU has it.
                    ("Trainer", "lora", lora_with_trainer, plain.answer_loss, (_HAS_BF16,)),
                    ("TRL", "lora", lora_with_trl, plain.answer_loss, (_HAS_BF16,)),
                )
                for bf16 in choices
            ),
        ]
    )
