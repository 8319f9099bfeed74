"""Gathers in build/docs the manual, the reference, and the files that the manual links to."""

import argparse
import inspect
import os
import re
import shutil
from pathlib import Path

import sparkloom as sl
from sparkloom import cli, ml
from sparkloom_server import __main__ as server

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build" / "docs"
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")
LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml", ".toml": "toml", ".conf": "nginx", "": "docker"}


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    for page in list(PAGES.glob("*.md")):
        page.write_text(OUTSIDE.sub(lambda link: f"]({copied(link[1])})", page.read_text()))
    for name, page in reference().items():
        write(f"reference/{name}.md", page)


def write(path, text):
    (PAGES / path).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / path).write_text(text)
    return path


def copied(path):
    """Its address in the site. A notebook is a download, and code becomes a page."""
    file = ROOT / path
    if file.suffix in (".md", ".ipynb"):
        return write(file.name, file.read_text().replace("](docs/", "]("))
    listings = [
        f"# {each.relative_to(ROOT)}\n\n````{LANGUAGES[each.suffix]}\n{each.read_text()}````\n\n"
        for each in (sorted(file.glob("[a-z]*.*")) if file.is_dir() else [file])
    ]
    return write(f"source/{path}.md", "---\nsearch:\n  exclude: true\n---\n\n" + "".join(listings))


def reference():
    exported = [getattr(sl, name) for name in sl.__all__ if not name.startswith("_")]
    classes = list(filter(inspect.isclass, exported))

    def kinds_of(*bases):
        return [each for base in bases for each in classes if issubclass(each, base)]

    keywords = [sl.TrainOptions, sl.PredictOptions, sl.EvaluateOptions]
    keywords += [sl.ChunkOptions, sl.NearestOptions, sl.DuplicateOptions, sl.MistakeOptions]
    options, tasks = [*keywords, *kinds_of(sl.LoRA, sl.Optimizer, sl.Strategy)], kinds_of(sl.Task)
    errors = kinds_of(sl.SparkloomError, Warning)
    first = [sl.connect, sl.Loom, sl.Job, sl.ScoringJob, sl.CascadeJob, sl.Model]
    others = [each for each in exported if each not in (*first, *options, *tasks, *errors)]
    stages = [ml.Estimator, ml.EstimatorOptions, ml.Transformer, ml.OutputOptions]
    return {
        "python": documented("Python", [*first, *others, *stages]),
        "options": documented("Options", options),
        "tasks": documented("Task classes", tasks),
        "errors": documented("Errors and warnings", errors),
        "commands": commands(),
    }


def documented(title, things):
    shown = [each for each in things if not each.__name__.startswith("_")]
    return f"# {title}\n\n" + "".join(f"::: {each.__module__}.{each.__name__}\n" for each in shown)


def commands():
    os.environ["COLUMNS"] = "92"
    # The client has only a heading for those that run on the server's host.
    parsers = subcommands(cli.build_parser()) | subcommands(server.build_parser())
    return "# Commands\n\n" + "".join(help_of(each, 2) for each in parsers.values())


def subcommands(parser):
    groups = [each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return groups[0] if groups else {}


def help_of(parser, level):
    own = f"{'#' * level} {parser.prog}\n\n```text\n{parser.format_help()}```\n\n"
    return own + "".join(help_of(each, level + 1) for each in subcommands(parser).values())


if __name__ == "__main__":
    main()
