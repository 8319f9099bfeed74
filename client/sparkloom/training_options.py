"""The options of `train`. Keywords, flags and their help all follow from these keys."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from typing_extensions import TypedDict

from sparkloom.data.tables import Table
from sparkloom.inference_options import PredictOptions
from sparkloom.model import Model
from sparkloom.options.lora import LoRA
from sparkloom.options.optimizers import Optimizer
from sparkloom.options.strategies import Strategy
from sparkloom.tasks import Task


class TrainingArguments(Protocol):
    """transformers' class, which the client does not import."""

    def to_dict(self) -> Mapping[str, Any]: ...


class Settings(TypedDict, total=False):
    """How a job trains. `job.settings` has each, with the server's choices filled in."""

    epochs: float | None
    """Passes over the data, which may be a fraction. By default the server chooses."""
    max_steps: int | None
    """The number of optimizer steps that each worker takes. Overrides `epochs`."""
    workers: int | None
    """How many copies of the model train side by side. It may exceed the cluster's slots. By default one
    for each 1,000 rows, but no more than 8 or than there are slots."""
    batch_size: int | None
    """Examples in one forward pass of one worker. By default the server chooses."""
    gradient_accumulation_steps: int | None
    """Forward passes in one optimizer step. By default 1."""
    global_batch_size: int | None
    """The examples in one optimizer step, over all workers. Give this or `batch_size`, not both."""
    optimizer: Optimizer | None
    """The optimizer that each worker runs. By default AdamW."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"] | None
    """How the learning rate changes from step to step. By default "linear"."""
    warmup_steps: float | None
    """The length of the warm-up, in steps. A value below 1 is a fraction of all steps. By default 0.1, or up
    to 0.5 under FedAvg."""
    lr_scaling: Literal["none", "linear", "sqrt"] | None
    """How the learning rate grows with the number of workers. By default the server chooses."""
    max_grad_norm: float | None
    """Gradients are clipped to this norm. By default 1, and 0 turns clipping off."""
    strategy: Strategy | None
    """How the workers' models are combined. By default the server chooses."""
    exchange: Literal["auto", "gang", "waves"] | None
    """With "gang", workers run together and exchange tensors directly. With "waves", they run as slots come
    free and exchange tensors through the store. By default "auto"."""
    seed: int | None
    """Decides the order of the data, new weights, dropout and masking. By default 0."""
    shuffle: bool | None
    """On by default. Off, each worker gets one contiguous range of rows, in the table's order."""
    reshuffle: bool | None
    """Whether examples move between workers from one epoch to the next. On by default."""
    group_by_length: bool | None
    """Batches examples of similar length, from 50 steps at a time, to save padding. On by default, except
    for an embedding model with `negative` or `mine_negatives`."""
    eval_steps: int | None
    """Validates about every N steps, at the end of a round. By default every epoch, or every round if you
    give `sync_every`."""
    metric_for_best_model: str | None
    """The validation metric that decides which model is best. By default "loss"."""
    greater_is_better: bool | None
    """By default true, unless that metric's name ends in loss, perplexity, mse, mae or error."""
    load_best_model_at_end: bool | None
    """Stores the model that validated best instead of the last one. On by default if you give
    `early_stopping_patience` or `metric_for_best_model`."""
    early_stopping_patience: int | None
    """Stops after this many validations in a row without an improvement."""
    save_steps: int | None
    """Takes a checkpoint about every N steps, beside those that the server takes on a timer."""
    save_total_limit: int | None
    """How many checkpoints are kept. By default 2."""
    precision: Literal["auto", "fp32", "bf16", "int8", "int4"] | None
    """By default "auto": a 16-bit model trains in bf16, and any other in fp32. Trained weights stay in fp32.
    "int8" and "int4" quantize the frozen base under LoRA, and compute in bf16."""
    shards: int | None
    """Splits each worker's weights, gradients and optimizer state over this many slots. By default 1."""
    micro_batch_tokens: int | None
    """A batch goes through the model in passes of at most this many tokens, padding included, unless its
    rows affect each other. By default the memory plan chooses."""
    gradient_checkpointing: bool | None
    """Computes activations twice instead of keeping them. By default only if splitting batches does not
    save enough memory."""


class ModelChanges(TypedDict, total=False):
    """What is changed in the model before it is trained."""

    lora: LoRA | None
    """Trains LoRA adapters and keeps the model's own weights frozen."""
    freeze: str | Sequence[str] | None
    """Glob patterns for parameters that are not trained, such as "bert.embeddings.*"."""
    config_overrides: Mapping[str, Any] | None
    """Values to change in the model's config. One that adds or resizes weights needs `from_scratch`."""
    tokenizer: str | Model | None
    """Takes the tokenizer from another model, and resizes the embeddings to fit it."""
    tokenizer_options: Mapping[str, Any] | None
    """Arguments for the tokenizer. They are saved with the model."""
    from_scratch: bool | None
    """Starts from random weights, and uses only the model's config."""
    teacher: str | Model | None
    """A classifier, or a language model with choices, whose probabilities stand in for labels."""


class Hooks(TypedDict, total=False):
    """Your own code: a function that is sent to the cluster, or "module:function", installed there."""

    optimizer_fn: str | Callable[[Any], Any] | None
    """Makes a torch optimizer from the model. The learning rate's schedule still applies."""
    loss_fn: str | Callable[[Any, Any], Any] | None
    """Gives a batch's mean loss, from the model and the batch."""
    collate_fn: str | Callable[..., Any] | None
    """Makes a batch from a list of examples. A parameter named `default` gets the task's own function."""
    metrics_fn: str | Callable[[list[Any], list[Any]], Mapping[str, Any]] | None
    """Gives more validation metrics by name, from all predictions and their labels."""


class HubOptions(TypedDict, total=False):
    """How a model is fetched."""

    revision: str | None
    """The hub model's branch, tag or commit."""
    token: str | None
    """For a private or gated hub model. Used for this one fetch, and never stored."""
    trust_remote_code: bool | None
    """Runs the model's own code, if the server's operator allows that."""


class TrainOptions(Settings, ModelChanges, Hooks, HubOptions, total=False):
    """The options of `train`, of sweeps and of the pyspark.ml estimator. None leaves one out."""

    task: Task | None
    """What to learn, and from which columns. A stored model keeps its own task by default."""
    name: str | None
    """The model is stored as the next version of this name. By default "model-" and the job's id."""
    validation: float | Table | None
    """A fraction of the data to hold out, or other rows to validate on."""
    learning_rate: float | None
    """Short for the optimizer's `lr`."""
    weight_decay: float | None
    """Short for the optimizer's `weight_decay`."""
    bf16: bool | None
    """transformers' spelling of the precision "bf16"."""
    teacher_options: PredictOptions | None
    """The teacher's options, as in `predict`, such as its template and its choices."""
    training_arguments: Mapping[str, Any] | str | os.PathLike[str] | TrainingArguments | None
    """transformers' TrainingArguments, its fields as a dict, or a JSON file of them. An option that you give
    by name overrides its field."""
