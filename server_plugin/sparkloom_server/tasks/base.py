"""What a task provides to predict, and what more to train. docs/adding-a-task.md walks through both."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import pyarrow as pa
import torch
from google.protobuf.message import Message

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_protos.v1.user_code_pb2 import Code
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.models.backend import Answers, Backend
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.head_start import HeadStart, load_with_rows
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.models.precision import Loading
from sparkloom_server.models.weights import save_in_parts
from sparkloom_server.tasks.columns import NULLABLE_ROLES
from sparkloom_server.tasks.labels import Labels

Spec = TypeVar("Spec", bound=Message)


@dataclass(frozen=True)
class Encoded:
    # One row an example, in any columns. An integer column "length" lets batches be grouped by it.
    examples: pa.Table
    # Shown to the user, summed over the data: such as truncated_rows, or skipped_rows for unusable ones.
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """The part of a task that is exported as ONNX."""

    # From the model and a batch to the tensor, or the tuple of them, that `output` names.
    run: Callable[[Any, Batch], Any]
    output: str | tuple[str, ...]
    # The first is traced, and all are checked. They differ in each of the `axes`, the inputs' first ones.
    batches: list[Batch]
    axes: tuple[str, ...]


@dataclass(frozen=True)
class VectorSpace:
    """What a search must know of a model that embeds."""

    # Of "text" and "image".
    inputs: tuple[str, ...]
    similarity: str = "cosine"
    # As the option `prompt` takes them. None if the model has no use for that option.
    query_prompt: str | None = None
    document_prompt: str | None = None


@dataclass(frozen=True)
class Predictor:
    # The roles of a call's arguments, in order. Those past the first `required` may be left out.
    roles: tuple[str, ...]
    output_type: pa.DataType
    # Gets an engine and a non-empty table with a column a role and no nulls; gives one value a row.
    run: Callable[[Any, pa.Table], pa.Array | Answers[pa.Array]]
    # The fields of InferenceOptions that it honours. Any other is refused.
    options: frozenset[str] = frozenset({"batch_size"})
    required: int = 1
    # If so, `run` gets a backend in place of an engine, and so works on any model, wherever it runs.
    asks_backend: bool = False

    def answers(self, backend: Backend, rows: pa.Table) -> Answers[pa.Array]:
        model = backend if self.asks_backend else getattr(backend, "engine", None)
        if model is None:
            raise PlanError("This call needs a model whose weights Sparkloom runs itself.")
        output = self.run(model, rows)
        return output if isinstance(output, Answers) else Answers(output)


class InferenceTask(ABC, Generic[Spec]):
    """Turns rows into a model's inputs, and its outputs into rows.

    The coordinator makes a task too, to check plans. There `folder` gives only its JSON files, so only
    `load_model` and a predictor's `run` may use weights or a tokenizer.
    """

    # The transformers class that loads it, such as "AutoModelForCausalLM".
    auto_class: ClassVar[str]
    # Endings of config.architectures that mark a model as made for this task.
    architectures: ClassVar[tuple[str, ...]] = ()
    # Modules that executors must have.
    packages: ClassVar[tuple[str, ...]] = ("torch", "transformers")
    # False if the user's code builds the module, which is then no model of transformers.
    has_base_model: ClassVar[bool] = True
    generates_text: ClassVar[bool] = False
    # Whether it has a `judge`, and so serves `mistakes`.
    judges_labels: bool = False
    # Whether its columns may be of other types than their roles suggest, such as numbers or chats for text.
    reads_any_type: ClassVar[bool] = False
    # The field of InferenceOptions that stands in for its message's `max_length`.
    length_option: ClassVar[str | None] = None
    # Makes a function of the user's code that an option holds. Only executors set it, in `open_task`.
    open_code: Callable[[str, Code], Callable[..., Any]]
    head_start = HeadStart()

    def __init__(self, spec: Spec, folder: ModelFolder, labels: Labels | None) -> None:
        self.spec = spec
        self.folder = folder
        self.labels = labels
        self._other_lengths: dict[int, Self] = {}

    @abstractmethod
    def input_columns(self) -> dict[str, str]:
        """From each role that inference reads to its column, in the order of a call's arguments."""

    @abstractmethod
    def predictor(self, options: InferenceOptions) -> Predictor: ...

    @classmethod
    def recognises(cls, config: Mapping[str, Any], file_names: list[str]) -> bool:
        return any(name.endswith(cls.architectures) for name in config.get("architectures") or ())

    def settle_pretrained(self) -> None:
        """Fills in `spec` and `labels` from the config of a model that is used as it is."""

    def vector_space(self) -> VectorSpace:
        raise PlanError(
            f"A {self.spec.DESCRIPTOR.name} model gives no vectors. Use an embedding model, or open this one "
            "with task=sl.Embedding() or task=sl.ImageEmbedding()."
        )

    def text_reader(self) -> Any:
        """The TextInferenceTask that tokenizes its texts, which `chunk` fits pieces to."""
        name = self.spec.DESCRIPTOR.name
        raise PlanError(f"This {name} model has no tokenizer to chunk texts with. Use a model of text.")

    def with_max_length(self, tokens: int) -> Self:
        """The same task with another `max_length`, or this one for 0."""
        if tokens and tokens not in self._other_lengths:
            if "max_length" not in self.spec.DESCRIPTOR.fields_by_name:
                raise PlanError(f"A {self.spec.DESCRIPTOR.name} model has no use for max_length.")
            spec: Any = copy.deepcopy(self.spec)
            spec.max_length = tokens
            self._other_lengths = {tokens: type(self)(spec, self.folder, self.labels)}
        return self._other_lengths.get(tokens, self)

    def with_loading(self, loading: Loading) -> Self:
        """The same task, whose `load_model` loads in another way than whole and in fp32."""
        other = copy.copy(self)
        other.folder, other._other_lengths = self.folder.with_loading(loading), {}
        return other

    def logits_predictor(self, options: InferenceOptions) -> Predictor:
        """Serves `model.forward`, with the roles input_ids and attention_mask."""
        raise PlanError(f"A {self.spec.DESCRIPTOR.name} model has no forward() on token ids.")

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        """From a row's inputs and then its label to a judgment of that label. See heads/judging.py."""
        raise NotImplementedError

    def name_labels(self, model: Any) -> None:
        """Before it is saved again: an imported model's config lacks the names that label_names gave."""
        config = getattr(model, "config", None)
        if self.labels and len(self.labels) == getattr(config, "num_labels", None):
            model.config.update(self.labels.as_config())

    def graph(self) -> Graph:
        raise PlanError(f"A {self.spec.DESCRIPTOR.name} model cannot be downloaded as ONNX.")

    @property
    def stored_type(self) -> torch.dtype:
        """The type that the model runs in unless another is asked for, and is published in."""
        return self.folder.stored_type

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        """The model on the CPU. For training, weights that the folder lacks are made anew."""
        return self.folder.load_model(self.auto_class, {}, for_training=for_training)

    def save_model(self, model: torch.nn.Module, target: Path) -> None:
        if self.folder.loading.paged:
            save_in_parts(model, target)
        else:
            model.save_pretrained(target)  # type: ignore[operator]


class TrainableTask(InferenceTask[Spec]):
    """Also turns rows into examples and batches, on which a model is trained and evaluated."""

    # A name in training/objectives.py. The default uses the task's own methods `loss` and `weight`.
    objective: str = "task_loss"
    scorer: Metrics = Metrics()
    tags_tokens: ClassVar[bool] = False
    # False for a task that can only be evaluated.
    trains: ClassVar[bool] = True
    learns_from_teacher: ClassVar[bool] = False
    # For the default objective: whether a batch's loss is the sum of its rows', so that it can run in parts.
    separable: ClassVar[bool] = False
    # Whether `annotate` needs to be called.
    annotates: ClassVar[bool] = False
    # For each training row. See training/data/mining.py.
    negatives_to_mine: int = 0
    # Roles in which a null means "none", rather than a row to skip. The task sees "", [] or 0.
    nullable_roles: ClassVar[frozenset[str]] = NULLABLE_ROLES
    # Rows that are equal in these roles lie on one side of the validation split. By default, the inputs.
    split_roles: ClassVar[tuple[str, ...]] = ()
    # For the defaults of a job and the estimate of its memory. 0 epochs lets the size of the data decide.
    usual_epochs: ClassVar[int] = 0
    lr_factor: ClassVar[float] = 1
    texts_per_example: ClassVar[int] = 1
    predicts_tokens: ClassVar[bool] = False

    @classmethod
    def has_negatives(cls, spec: Any) -> bool:
        """Whether its objective is `in_batch_negatives`, so that replicas need one another's examples."""
        return False

    @classmethod
    def usual_negatives(cls, spec: Any) -> int:
        """The texts of an example beyond `texts_per_example`, until `encode` has counted its "negatives"."""
        return 0

    # The coordinator calls these too.

    def training_columns(self) -> dict[str, str]:
        """From each role that training and evaluation read to its column."""
        return {**self.input_columns(), "label": cast(Any, self.spec).label or "label"}

    def evaluation_columns(self, named: Mapping[str, str]) -> dict[str, str]:
        """The training columns, with those that the caller of `evaluate` names in their places."""
        return {**self.training_columns(), **named}

    @abstractmethod
    def settle(self, schema: pa.Schema) -> list[str]:
        """Checks the types of the training columns, named by role, and fills in what they decide in
        `spec`. Also called before an evaluation. Returns notes for the user."""

    def optional_roles(self) -> frozenset[str]:
        """Those whose columns the data may lack. The task's rows then lack them too."""
        return frozenset()

    def class_role(self) -> str | None:
        """The role whose values, flattened, make up `labels`. The validation split looks after each class."""
        return None

    def gives_one_example_a_row(self, schema: pa.Schema, *, blanks: bool) -> bool:
        """Whether `encode` is sure to pack, split and skip none of a table's rows, so that a job can count
        its steps first and encode while it trains. `blanks` tells whether any text has nothing to read."""
        return False

    def metric_names(self) -> tuple[str, ...] | None:
        """What `metrics` gives beside "loss"; None if that is known only by running it."""
        return self.scorer.names

    def loss_terms(self) -> object:
        """What its loss depends on beside the model's answers. Two losses compare only if this is equal."""
        return set(self.labels.names) if self.labels else None

    def require_references(self) -> None:
        """Refuses `evaluate(generate=True)`, unless the task has `references`."""
        raise PlanError(f"A {self.spec.DESCRIPTOR.name} model has no answers to compare its texts with.")

    # Only executors call these.

    def references(self, rows: pa.Table) -> list[str | None]:
        """The text that the model should generate for each row, or None if the row has none."""
        raise NotImplementedError

    @abstractmethod
    def encode(self, rows: pa.Table) -> Encoded:
        """Turns a non-empty table, with a column a role and no nulls, into examples. Runs once a row."""

    @abstractmethod
    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        """In training, torch's global generator is seeded for this step: draw all randomness from it."""

    @abstractmethod
    def tally(self, engine: Engine, batch: Batch) -> Tally:
        """The sums that `scorer` needs of a batch, which is on the engine's device."""

    def tally_answers(self, backend: Any, rows: pa.Table) -> tuple[Tally, list[str]]:
        """In place of `tally`, where a backend has no engine. Also gives the errors of rows that failed."""
        raise PlanError("This model gives no logits, and so no loss. To score its texts, pass generate=True.")

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        """As `encode`, for a task whose training examples cut or join rows."""
        return self.encode(rows)

    def annotate(self, engine: Engine, examples: pa.Table) -> pa.Table:
        """Adds to a job's examples what the model says of them before it is trained. Runs once a job."""
        return examples

    def show(self, rows: pa.Table) -> Iterator[list[Span]]:
        """The examples that `encode` makes of the rows, as `job.examples()` shows them."""
        return iter(())

    def metrics(self, tally: Tally) -> dict[str, float]:
        """From the tally of all the data. In a job, "loss" is among them."""
        return self.scorer.compute(tally)

    def config_for_training(self) -> dict[str, Any]:
        """Config values that the task imposes on the base model, such as its labels."""
        return {}

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        load = partial(self.load_weights, for_training=for_training)
        if not for_training:
            return load({})
        return load_with_rows(load, self.config_for_training(), self.head_start, self.folder)

    def load_weights(self, imposed: Mapping[str, Any], *, for_training: bool) -> Any:
        return self.folder.load_model(self.auto_class, imposed, for_training=for_training)

    def frozen_part(self, model: Any) -> torch.nn.Module | None:
        """A module that is not trained, and gets no adapters."""
        return None

    def make_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer | None:
        """An optimizer to use in place of the plan's. The schedule scales its learning rates."""
        return None

    def save_processor(self, target: Path) -> None:
        """Writes what is needed beside config and weights, such as the tokenizer."""


def trainable(task: InferenceTask[Spec]) -> TrainableTask[Spec]:
    if not hasattr(task, "training_columns"):  # A task with hooks only wraps a TrainableTask.
        name = task.spec.DESCRIPTOR.name
        raise PlanError(f"The task {name} only predicts, so it cannot be used to train or to evaluate.")
    return cast(TrainableTask[Spec], task)
