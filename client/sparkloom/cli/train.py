"""`sparkloom train`."""

from __future__ import annotations

import argparse
import copy
import dataclasses
from collections import defaultdict
from typing import Any

import pyarrow as pa

from sparkloom import plans
from sparkloom.cli import console, flags, jobs, model_flags, plan_files, reading, sources
from sparkloom.cli.columns import INPUT_ROLES
from sparkloom.cli.files import labels
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.loom import Loom
from sparkloom.options.descriptions import described
from sparkloom.options.inference import inference_options, template_columns
from sparkloom.options.lora import LoRA
from sparkloom.options.optimizers import Optimizer
from sparkloom.options.strategies import Strategy
from sparkloom.tasks import TASKS, class_of, roles_of, spec_of
from sparkloom.training_options import Hooks, ModelChanges, Settings, TrainOptions
from sparkloom.transport import spark
from sparkloom.transport.spark import DataFrame
from sparkloom_protos.columns import quoted
from sparkloom_protos.errors import PlanError
from sparkloom_protos.templates import CELL
from sparkloom_protos.v1 import tasks_pb2

_OPTIMIZERS = flags.FlagGroup("optimizer", Optimizer._kinds())
_STRATEGIES = flags.FlagGroup("strategy", Strategy._kinds(), {"betas": "outer_betas"})
_LORA = flags.FlagGroup(
    "lora",
    {"lora": LoRA},
    {each.name: f"lora_{each.name.removeprefix('lora_')}" for each in dataclasses.fields(LoRA)},
)
# The options whose flags follow from their types, by the title of their group.
_PLAIN = {
    "training": [
        name for name in (*Settings.__annotations__, "bf16") if name not in ("optimizer", "strategy")
    ],
    "changes to the model": [
        name for name in ModelChanges.__annotations__ if name not in ("lora", "teacher")
    ],
    "your own code, as module:function on the executors": list(Hooks.__annotations__),
}
_USUAL = (
    "file table query model from_model name validation task epochs batch_size workers precision lr strategy "
    "lora"
)
# Enough to show a table's labels to the reader of a validation file.
_MOST_LABELS = 100_000
_SHORTHANDS = {"lr": "learning_rate", "weight_decay": "weight_decay"}
_EXAMPLES = """\
sparkloom train news.csv --model google/bert_uncased_L-2_H-128_A-2 --task text-classification \\
    --text body --label topic --name topics --epochs 2 --lr 2e-4 --validation 0.1
sparkloom train chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --task causal-lm \\
    --messages messages --lora --name helper --remote sc://spark.example.com:15002 --detach
sparkloom train --table news.labelled --validation-table news.held_out --from-model topics
sparkloom train --plan topics.json --seed 1"""


def add_commands(root: Parser) -> None:
    parser = root.command("train", train, "FILE --model ID --task TASK", examples=_EXAMPLES)
    jobs.add_waiting_flags(parser, detach=True)
    parser.add_argument(
        "--plan", metavar="FILE", help="Reads flags from a JSON file. Other flags override it."
    )
    parser.add_argument(
        "--save-plan", metavar="FILE", help="Writes the flags to a JSON file, and runs nothing."
    )
    parser.add_argument("--dry-run", action="store_true", help=described(Loom.train).get("dry_run"))
    _add_plan_flags(parser)
    parser.keep_help_short(_USUAL)


def _add_plan_flags(parser: Parser) -> None:
    known = defaultdict(str, described(TrainOptions))
    data = parser.add_argument_group("data and model")
    add = data.add_argument
    sources.add_source(data)
    add("--validation", metavar="FRACTION|FILE", help=known["validation"])
    sources.add_cluster_flags(data, "validation")
    add("--name", type=model_flags.model_name, help=known["name"])
    add("--model", metavar="ID", help="A hub id, or the URI of a folder on the cluster.")
    add("--from-model", metavar="NAME", help="A stored model to train further, as topics or topics:2.")
    add("--teacher", metavar="MODEL", help=known["teacher"])
    add("--teacher-options", type=flags.json_value, metavar="JSON", help=known["teacher_options"])
    add("--training-arguments", metavar="FILE", help=known["training_arguments"])
    model_flags.add_hub_flags(parser, task=False)
    model_flags.add_task_flags(parser, known["task"], training=True)
    for title, names in _PLAIN.items():
        flags.add_options(parser.add_argument_group(title), TrainOptions, names)
    for family in (_OPTIMIZERS, _STRATEGIES):
        group = parser.add_argument_group(f"the {family.name}")
        group.add_argument(f"--{family.name}", choices=family.kinds, help=known[family.name])
        family.add_to(group)
        if family is _OPTIMIZERS:
            group.add_argument("--learning-rate", dest="lr", type=flags.number, metavar="X", help="As --lr.")
    group = parser.add_argument_group("LoRA", "Any of these flags turns LoRA on.")
    group.add_argument("--lora", action=argparse.BooleanOptionalAction, help=known["lora"])
    _LORA.add_to(group)
    reading.add_reading_flags(parser)


def train(arguments: Arguments) -> None:
    """Fine-tune a model on a file or a table, and store the result."""
    plan_parser = Parser(prog="sparkloom train", add_help=False)
    _add_plan_flags(plan_parser)
    if "plan" in arguments:
        arguments = _over(plan_files.load(arguments.plan, plan_parser), arguments)
    options = _options(arguments)
    if "save_plan" in arguments:
        plan_files.save(arguments.save_plan, arguments, plan_parser)
        return
    jobs.refuse_detaching_from_local(arguments)
    options |= model_flags.hub_options(arguments)
    source = sources.required(arguments)
    held_out = None if "validation" in options else sources.given(arguments, "validation")
    sources.check(arguments, source, *filter(None, [held_out]))
    # A fault in the file shows before a server is started, unless only the server knows the task.
    model, known = getattr(arguments, "model", None), []
    if "from_model" in arguments:
        model = model_flags.stored(console.loom_of(arguments), arguments.from_model)
        known = model.labels
    task = plans.train_message(model, options).task
    if "teacher" in arguments:
        teacher = model_flags.open_model(console.loom_of(arguments), Arguments(model=arguments.teacher))
        options |= {"teacher": teacher, **flags.given(arguments, ["teacher_options"])}
        asked = inference_options(options.get("teacher_options", {}), owner="--teacher-options")
        cells = {name.replace("`", ""): CELL for name in template_columns(asked)}
        inputs = {name: role for name, role in roles_of(task).items() if role in INPUT_ROLES}
        data = source.examples(task, roles=cells | inputs)
    else:
        data = source.examples(task, known)
    if isinstance(held_out, sources.FileSource):
        task, known = (task, teacher.labels) if "teacher" in options else _as_in(data, task)
    if held_out:
        options["validation"] = held_out.examples(task, known)
    loom = console.loom_of(arguments)
    if "dry_run" in arguments:
        plan = loom.train(model, data, dry_run=True, **options)
        return console.show(arguments, {**dataclasses.asdict(plan), "fits": plan.fits}, str(plan))
    job = loom.train(model, data, **options)
    if console.is_watched(arguments):
        console.say(f"job {job.id}")
    jobs.follow(job, arguments)


def _over(plan: Arguments, arguments: Arguments) -> Arguments:
    """Rows that the command line names replace the plan's, whether those are a file, a table or a query."""
    for side in ("", "validation"):
        if sources.given(arguments, side):
            for name in sources.names_of(side):
                vars(plan).pop(name, None)
    both = Arguments(**vars(plan) | vars(arguments))
    if "file" not in both and plan_files.is_number(getattr(both, "validation", "0")):
        for name in set(reading.file_flags(plan)) - vars(arguments).keys():
            delattr(both, name)
    return both


def _options(arguments: Arguments) -> dict[str, Any]:
    """The arguments of `Loom.train`, checked as far as that needs neither files nor a server."""
    if "teacher_options" in arguments and (
        "teacher" not in arguments or not isinstance(arguments.teacher_options, dict)
    ):
        raise PlanError("--teacher-options takes a JSON object, and needs --teacher.")
    for side in ("", "validation"):
        sources.given(arguments, side)
    if "model" in arguments and "from_model" in arguments:
        raise PlanError("Give --model or --from-model, not both.")
    if "task" not in arguments and "from_model" not in arguments:
        raise PlanError(
            "train needs --task, such as --task text-classification. See `sparkloom train --help`."
        )
    if "model" in arguments:
        plans.refuse_path(arguments.model)
    elif "from_model" not in arguments and TASKS[arguments.task]._has_base_model:
        raise PlanError("train needs --model with a hub id, or --from-model with a stored model's name.")
    options = flags.given(
        arguments, ["name", "training_arguments", *(name for names in _PLAIN.values() for name in names)]
    )
    options["task"] = model_flags.task_from(arguments)
    for family, usual in ((_OPTIMIZERS, "adamw"), (_STRATEGIES, "fedavg")):
        given = family.given(arguments)
        if family.name not in arguments and given.keys() <= _SHORTHANDS.keys():
            # These two leave the rest of an optimizer in --training-arguments as it is.
            options |= {_SHORTHANDS[name]: value for name, value in given.items()}
        else:
            options[family.name] = family.make(getattr(arguments, family.name, usual), given)
    if getattr(arguments, "lora", _LORA.given(arguments)):
        options["lora"] = _LORA.make("lora", _LORA.given(arguments))
    if plan_files.is_number(getattr(arguments, "validation", "")):
        options["validation"] = float(arguments.validation)
    if options["task"]:
        plans.train_message(getattr(arguments, "model", None), options)
    return options


def _as_in(data: pa.Table | DataFrame, task: tasks_pb2.Task) -> tuple[tasks_pb2.Task, list[Any]]:
    """The task and the labels with which another file's labels take the type of those in `data`."""
    columns = [_labels(data, name) for name, role in roles_of(task).items() if role in ("label", "labels")]
    settled = copy.deepcopy(task)
    if class_of(task)._regresses and not spec_of(task).problem_type:
        kind = columns[0].type
        spec_of(settled).problem_type = (
            "regression"
            if pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            else f"{'multi' if pa.types.is_list(kind) else 'single'}_label_classification"
        )
    found = (label for column in columns for label in labels.flat(column.to_pylist()))
    return settled, list(dict.fromkeys(label for label in found if isinstance(label, str | int)))


def _labels(data: pa.Table | DataFrame, name: str) -> pa.ChunkedArray:
    if isinstance(data, pa.Table):
        return data[name]
    with spark.our_errors():
        return spark.collect(data.select(quoted(name)).distinct().limit(_MOST_LABELS))[0]
