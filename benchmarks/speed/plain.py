"""Plain transformers, as the contenders share it."""

import tempfile
from functools import cache, partial

import torch
import transformers

from benchmarks.speed.work import BATCH, CHAT_MODEL, CLASSES, EPOCHS, LR, TINY_BERT

HAS_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@cache
def loaded(name, auto_class="AutoModelForSequenceClassification"):
    return getattr(transformers, auto_class).from_pretrained(name).eval()


def new_classifier(name=TINY_BERT):
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=CLASSES)


def by_length(ids, size):
    order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def padded(tokenizer, ids, rows):
    return tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")


@torch.inference_mode()
def classify(model, texts, tokenizer_name=TINY_BERT):
    """In batches of similar length."""
    tokenizer, labels = tokenizer_of(tokenizer_name), {}
    ids = tokenizer(list(texts), truncation=True, max_length=512)["input_ids"]
    for rows in by_length(ids, BATCH):
        labels.update(
            zip(rows, model.eval()(**padded(tokenizer, ids, rows)).logits.argmax(-1).tolist(), strict=True)
        )
    return [labels[row] for row in range(len(ids))]


def classify_with_weights(weights, texts):
    model = new_classifier()
    model.load_state_dict(weights)
    return classify(model, texts)


def make_trainer(rows, name=TINY_BERT, batch_size=BATCH, epochs=EPOCHS, lr=LR, bf16=False):
    """With dynamic padding and grouping by length, as the docs of Trainer advise for speed."""
    tokenizer = tokenizer_of(name)
    ids = tokenizer([row["text"] for row in rows], truncation=True, max_length=512)["input_ids"]
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        train_sampling_strategy="group_by_length",
        use_cpu=True,
        bf16=bf16,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    examples = [{"input_ids": each, "labels": row["label"]} for each, row in zip(ids, rows, strict=True)]
    return transformers.Trainer(
        new_classifier(name), arguments, train_dataset=examples, processing_class=tokenizer
    )


def answer_examples(rows):
    """With a loss on the answers only."""
    tokenizer = tokenizer_of(CHAT_MODEL)
    encode = partial(tokenizer.apply_chat_template, return_dict=False)
    for row in rows:
        # The line break after the last end token is never generated.
        ids, asked = (
            encode(row["messages"])[:-1],
            len(encode(row["messages"][:-1], add_generation_prompt=True)),
        )
        yield {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}


@torch.no_grad()
def answer_loss(model, rows):
    batch = transformers.DataCollatorForSeq2Seq(tokenizer_of(CHAT_MODEL))(list(answer_examples(rows)))
    return model.eval()(**batch).loss.item()
