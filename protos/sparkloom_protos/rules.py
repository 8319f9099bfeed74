"""The values that a field may take. The client checks them as options are made, the server again."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import Message

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.tasks_pb2 import ProbeClassification
from sparkloom_protos.v1.training_pb2 import TrainingOptions

CHUNK_BYTES = 8 << 20
MAX_WORKERS = MAX_CHOICES = MAX_CALLS = 4096
MAX_HITS, MAX_BLOCKS = 10_000, 128
MAX_COMPARED = 8
MAX_PAGE, MAX_DAYS = 1000, 366
JOB_STATUSES = ("submitting", "queued", "running", "succeeded", "failed", "cancelled")
JOB_KINDS = ("train", "score", "cascade")
EVERY_TENANT = "*"
# In a download: the model's task and labels, as the server reads them again.
TASK_FILE = "sparkloom_task.json"
# Among the files of an export for MLflow: the signature, the code and the requirements.
MLFLOW_KIT = "mlflow_kit.zip"
# Starts every tenant's token, so that a client, or a scanner for leaked secrets, can tell one.
TOKEN_PREFIX = "sparkloom_"


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


POSITIVE = Rule(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
FRACTION = Rule(lambda value: 0 < value < 1, "between 0 and 1")
PROBABILITY = Rule(lambda value: 0 <= value <= 1, "from 0 to 1")
NAME = Rule(
    lambda value: re.fullmatch(r"\w[\w.-]{0,99}", value) is not None,
    "up to 100 letters, digits, '_', '.' and '-', starting with a letter or digit",
)
TENANT = Rule(
    lambda value: re.fullmatch(r"\w[\w.@+-]{0,99}", value, re.ASCII) is not None,
    "up to 100 ASCII letters, digits, '_', '.', '@', '+' and '-', starting with a letter or digit",
)
CLIENT_MADE_ID = Rule(lambda value: re.fullmatch("[0-9a-f]{32}", value) is not None, "32 hexadecimal digits")

# Keyed by "Message.field", or by "field" for every message that has one.
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        (
            *("epochs", "max_steps", "batch_size", "global_batch_size", "gradient_accumulation_steps"),
            *("eval_steps", "save_steps", "save_total_limit", "early_stopping_patience", "max_length"),
            *("lr", "eps", "outer_lr", "tau", "r", "lora_alpha", "max_target_length", "Embedding.scale"),
            *(
                "lr_factor",
                "max_new_tokens",
                "repetition_penalty",
                "logits_to_keep",
                "micro_batch_tokens",
                "beta",
                "max_answer_length",
                "truncate_dim",
                "matryoshka",
                "max_input_length",
                "token_budget",
                "timeout_seconds",
            ),
        ),
        POSITIVE,
    ),
    **dict.fromkeys(("warmup_steps", "max_grad_norm", "weight_decay"), NOT_NEGATIVE),
    **dict.fromkeys(("betas", "momentum", "outer_momentum", "lora_dropout"), BELOW_ONE),
    **dict.fromkeys(("Train.name", "FinishUpload.name", "OpenEndpoint.name"), NAME),
    "alias": Rule(
        lambda value: re.fullmatch(r"[a-z][a-z0-9_-]{0,49}", value) is not None and value != "latest",
        "up to 50 small letters, digits, '_' and '-', starting with a letter, and not 'latest'",
    ),
    **dict.fromkeys(
        ("CreateFunction.name", "FunctionRef.name"),
        Rule(
            lambda value: re.fullmatch(r"[A-Za-z_]\w{0,99}", value, re.ASCII) is not None,
            "up to 100 ASCII letters, digits and '_', not starting with a digit",
        ),
    ),
    "RegisterModel.name": Rule(
        lambda value: re.fullmatch(r"[^\W\d]\w*", value) is not None,
        "letters, digits and '_', not starting with a digit",
    ),
    **dict.fromkeys(("Command.id", "upload_id", "FinishUpload.model_id"), CLIENT_MADE_ID),
    "ShareModel.tenant": Rule(
        lambda value: value == EVERY_TENANT or TENANT.holds(value), f"'{EVERY_TENANT}', or {TENANT.wanted}"
    ),
    **dict.fromkeys(
        ("workers", "shards"), Rule(lambda value: 1 <= value <= MAX_WORKERS, f"from 1 to {MAX_WORKERS}")
    ),
    "max_concurrent": Rule(lambda value: 1 <= value <= MAX_CALLS, f"from 1 to {MAX_CALLS}"),
    "max_failed": Rule(
        lambda value: 0 <= value < 1 or (value >= 1 and value.is_integer()),
        "a share of the rows, such as 0.01, or a whole number of rows",
    ),
    "mine_negatives": Rule(lambda value: value <= 64, "from 0 to 64"),
    "seed": Rule(lambda value: value < 2**63, "below 2**63"),
    **dict.fromkeys(("validation_fraction", "mlm_probability"), FRACTION),
    **dict.fromkeys(("Cascade.agreement", "Cascade.confidence", "Recall.recall"), FRACTION),
    **dict.fromkeys(("threshold", "min_p"), PROBABILITY),
    **dict.fromkeys(
        ("top_p", "typical_p", "effort"), Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
    ),
    **dict.fromkeys(
        ("num_beams", "num_return_sequences"), Rule(lambda value: 1 <= value <= 256, "from 1 to 256")
    ),
    "temperature": Rule(lambda value: value > 0, "above 0 (for greedy decoding, pass do_sample=False)"),
    "image_size": Rule(lambda value: 8 <= value <= 4096, "from 8 to 4096"),
    "max_image_size": Rule(lambda value: value >= 8, "at least 8"),
    **dict.fromkeys(
        ("JobRef.id", "ModelRef.id", "owner"), Rule(lambda value: len(value) <= 256, "at most 256 characters")
    ),
    "WatchJob.seconds": Rule(lambda value: 0 <= value <= 60, "from 0 to 60"),
    **dict.fromkeys(
        ("Nearest.k", "candidates"), Rule(lambda value: 1 <= value <= MAX_HITS, f"from 1 to {MAX_HITS:,}")
    ),
    "blocks": Rule(lambda value: 1 <= value <= MAX_BLOCKS, f"from 1 to {MAX_BLOCKS}"),
    "note": Rule(lambda value: len(value) <= 1000, "at most 1,000 characters"),
    "Page.size": Rule(lambda value: value <= MAX_PAGE, f"from 0 to {MAX_PAGE:,}"),
    "Page.token": Rule(lambda value: len(value) <= 4096, "one that an earlier page gave"),
    **dict.fromkeys(
        ("search", "ModelListing.name", "AliasListing.name"),
        Rule(lambda value: len(value) <= 1000, "at most 1,000 characters"),
    ),
    "days": Rule(lambda value: 1 <= value <= MAX_DAYS, f"from 1 to {MAX_DAYS}"),
    "Evaluate.by": Rule(bool, "the name of a column"),
    "stop_strings": Rule(bool, "a string that is not empty"),
    "choices": Rule(lambda value: bool(value.strip()), "strings that are not blank"),
    "InferenceOptions.schema": Rule(lambda value: len(value) <= 100_000, "at most 100,000 characters"),
}

_PRECISIONS = ("auto", "fp32", "bf16", "int8")
CHOICES: dict[str, tuple[str, ...]] = {
    "TrainingOptions.exchange": ("auto", "gang", "waves"),
    "lr_scheduler_type": ("linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"),
    "lr_scaling": ("none", "linear", "sqrt"),
    "compression": ("none", "bf16", "int8"),
    **dict.fromkeys(("InferenceOptions.precision", "Evaluate.precision"), _PRECISIONS),
    "TrainingOptions.precision": (*_PRECISIONS, "int4"),
    "problem_type": ("single_label_classification", "multi_label_classification", "regression"),
    "Embedding.pooling": ("mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"),
    "ImageClassification.problem_type": ("single_label_classification", "multi_label_classification"),
    "ImageClassification.augment": ("crop", "flip", "rotate", "color"),
    "ObjectDetection.augment": ("flip", "color"),
    "box_format": ("xyxy", "xywh", "cxcywh"),
    "loss_name": ("cross_entropy", "binary_cross_entropy", "mse", "l1"),
    "ModuleArgument.dtype": ("float32", "int64", "bool"),
    "ExportModel.format": ("transformers", "onnx", "mlflow"),
    "ExportModel.precision": ("fp32", "bf16", "fp16"),
    "EndpointSettings.kind": ("chat", "embedding"),
    "similarity": ("cosine", "dot", "euclidean"),
    "Side.holds": ("text", "image", "vector"),
    "JobListing.status": JOB_STATUSES,
    "JobListing.kind": JOB_KINDS,
    "ModelCall.method": ("predict", "generate", "forward"),
}
_LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae", "error")
_ERROR_RATES = ("wer", "cer")


def shuffles(options: TrainingOptions) -> bool:
    return options.shuffle or not options.HasField("shuffle")


def probe_roles(spec: ProbeClassification) -> dict[str, str]:
    """From each role that a student reads to its column, in the order of a call's arguments."""
    more = {f"text_{number}": column for number, column in enumerate(spec.more_texts, 3)}
    columns = {"text": spec.text, "text_pair": spec.text_pair, **more, "image": spec.image}
    return {role: column for role, column in columns.items() if column}


def greater_is_better(metric: str) -> bool:
    """Judged by the name's ending, so that it serves the user's own metrics too."""
    return not metric.endswith(_LOWER_IS_BETTER) and metric.rpartition("_")[2] not in _ERROR_RATES


def walk(message: Message) -> Iterator[Message]:
    """The message and every message that is set inside it."""
    yield message
    for _, value in message.ListFields():
        for item in _items(value):
            if isinstance(item, Message):
                yield from walk(item)


def check(message: Message) -> None:
    """Raises a PlanError that names the first field with a value that it may not have."""
    for part in walk(message):
        for field, value in part.ListFields():
            if field.name == "betas" and len(value) != 2:
                raise PlanError(f"betas must be two numbers, not {list(value)}.")
            if field.name == "choices" and not len(value) == len(set(value)) <= MAX_CHOICES:
                raise PlanError(f"choices must all differ, and there may be at most {MAX_CHOICES:,}.")
            for item in _items(value):
                _check_value(part.DESCRIPTOR.name, field.name, item)


def _items(value: Any) -> list[Any]:
    return [value] if isinstance(value, Message | str | bytes | int | float) else list(value)


def _check_value(owner: str, name: str, value: Any) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise PlanError(f"{name} must be a finite number, not {value}.")
    # Never quoted here, nor passed to an HTTP library whose complaint would quote it.
    if name == "token" and not re.fullmatch("[!-~]*", value):
        raise PlanError("token must be ASCII, with no spaces or line breaks.")
    rule = RULES.get(f"{owner}.{name}") or RULES.get(name)
    if rule and not rule.holds(value):
        raise PlanError(f"{name} must be {rule.wanted}, not {value!r:.300}.")
    choices = CHOICES.get(f"{owner}.{name}") or CHOICES.get(name)
    if choices and value not in choices:
        raise PlanError(f"{name} cannot be {value!r}. {suggest(value, choices)}")
