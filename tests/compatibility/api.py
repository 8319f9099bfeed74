"""The public surface, as lines that each stay true in every later release. Run to record additions."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import sparkloom
import sparkloom.ml
from sparkloom.cli import build_parser
from sparkloom_protos import v1
from sparkloom_server.__main__ import build_parser as build_server_parser
from sparkloom_server.config import Config

RECORD = Path(__file__).with_name("api.txt")


def surface():
    commands = (
        line for build in (build_parser, build_server_parser) for line in _commands(build(), "sparkloom")
    )
    return {*_python(), *commands, *_protocol(), *_settings()}


def _python():
    for module in (sparkloom, sparkloom.ml):
        for name in module.__all__:
            yield from _named(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"option train({name}=)" for name in sparkloom.plans.TRAIN_OPTIONS)


def _named(path, value):
    yield f"name {path}"
    if inspect.isfunction(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.kind is not parameter.VAR_KEYWORD:
                position = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
                yield f"argument {path}({parameter.name}) {position}"
    elif inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            yield from (f"argument {path}({field.name}) by name" for field in dataclasses.fields(value))
            return
        yield from (
            f"base {path}: {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception)
        )
        ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("sparkloom.")]
        for name, member in {name: each for base in ours for name, each in vars(base).items()}.items():
            if not name.startswith("_") or name == "__call__":
                yield from _named(f"{path}.{name}", member)


def _commands(parser, path):
    yield f"command {path}"
    for action in parser._actions:
        yield from (f"flag {path} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _commands(child, f"{path} {name}")


def _protocol():
    for module in pkgutil.iter_modules(v1.__path__):
        for message in importlib.import_module(
            f"{v1.__name__}.{module.name}"
        ).DESCRIPTOR.message_types_by_name.values():
            for field in message.fields:
                kind = field.message_type.name if field.message_type else f"type {field.type}"
                many = "repeated " if field.is_repeated else ""
                yield f"field {message.name}.{field.name} = {field.number}, {many}{kind}"


def _settings():
    return (f"setting spark.sparkloom.{name}" for name in Config.__struct_encode_fields__)


if __name__ == "__main__":
    recorded = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded | surface())))
