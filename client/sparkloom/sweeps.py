"""A search over options, as jobs that share one copy of the data and queue for slots."""

from __future__ import annotations

import itertools
import math
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sparkloom import plans
from sparkloom.job import Job
from sparkloom.model import Model
from sparkloom.options.messages import refuse_unknown
from sparkloom.transport.link import Link
from sparkloom_protos import rules
from sparkloom_protos.errors import PlanError, SparkloomError, TrainingError, suggest

MAX_TRIALS = 1000
Search = Mapping[str, Sequence[Any] | Callable[[random.Random], Any]]


class Sweep:
    """The trials of one search. Each is an ordinary job, whose model is named as in "topics-trial-3".

    Attributes:
        jobs: The trials, in the order in which they were submitted.
        metric: The validation metric that ranks them.
    """

    def __init__(self, jobs: list[Job], choices: list[dict[str, Any]], metric: str, greater: bool) -> None:
        self.jobs = jobs
        self.metric = metric
        self._choices = choices
        self._sign = -1 if greater else 1

    def wait(self, *, timeout: float | None = None, progress: bool = True) -> Model:
        """Waits for every trial, and returns the best model. A trial that fails does not stop the rest."""
        deadline = None if timeout is None else time.monotonic() + timeout
        models, failures = [], []
        for job in self.jobs:
            try:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                models.append(job.wait(timeout=left, progress=progress))
            except SparkloomError as error:
                if isinstance(error, TimeoutError | ConnectionError):
                    raise
                failures.append(error)
        if not models:
            raise TrainingError(f"Every trial failed. The first error was: {failures[0]}")
        if self.metric not in models[0].metrics:
            raise PlanError(
                f"The trials have no metric {self.metric!r}. {suggest(self.metric, models[0].metrics)}"
            )
        best = min(models, key=lambda model: self._rank(model.metrics))
        if not math.isfinite(self._rank(best.metrics)):
            raise TrainingError(f"No trial has a finite {self.metric}, so none is the best. See trials().")
        return best

    def trials(self) -> list[dict[str, Any]]:
        """A row for each trial as it stands now, best first: its job, status, options and metrics."""
        rows = []
        for job, choice in zip(self.jobs, self._choices, strict=True):
            info = job.info()
            row = {"job": job.id, "name": job.name, "status": info["status"], **choice}
            error = {"error": info["failure"]["message"]} if "failure" in info else {}
            rows.append(row | info.get("model", {}).get("metrics", {}) | error)
        return sorted(rows, key=self._rank)

    def cancel(self) -> None:
        """Stops every trial that has not ended."""
        # In reverse, so that a freed slot does not start a trial that is still queued.
        for job in reversed(self.jobs):
            job.cancel()

    def _rank(self, metrics: Mapping[str, Any]) -> float:
        value = metrics.get(self.metric, math.nan)
        return self._sign * value if math.isfinite(value) else math.inf


def start_sweep(
    link: Link,
    train: Callable[..., Job],
    model: Any,
    data: Any,
    search: Search,
    trials: int | None,
    metric: str,
    options: Mapping[str, Any],
) -> Sweep:
    if options.get("validation") is None:
        raise PlanError("A sweep compares its trials on validation data. Pass validation=0.1, or a table.")
    refuse_unknown("sweep", search, plans.TRAIN_OPTIONS)
    if fixed := [name for name in search if name in ("name", "validation") or options.get(name) is not None]:
        raise PlanError(f"{fixed[0]} cannot be searched: it is fixed for the whole sweep.")
    choices = _choices(search, trials, options.get("seed") or 0)
    name = options.get("name") or f"sweep-{uuid.uuid4().hex[:8]}"
    every = [{**options, **choice, "name": f"{name}-trial-{n}"} for n, choice in enumerate(choices, 1)]
    # All are checked before any runs.
    messages = [plans.train_message(model, each) for each in every]
    greater = options.get("greater_is_better", rules.greater_is_better(metric))
    sweep = Sweep([], choices, metric, greater)
    # The server shuffles as it copies, so trials that keep the table's order need a copy of their own.
    copied_by: dict[bool, str] = {}
    try:
        for trial, plan in zip(every, messages, strict=True):
            if (shuffled := rules.shuffles(plan.options)) in copied_by:
                plan.data_of_job = copied_by[shuffled]
                sweep.jobs.append(Job(link, link.command(train=plan).job, submitted=True))
            else:
                sweep.jobs.append(train(model, data, **trial))
                copied_by[shuffled] = sweep.jobs[-1].id
    except BaseException:
        with suppress(SparkloomError):
            sweep.cancel()
        raise
    return sweep


def _choices(search: Search, trials: int | None, seed: int) -> list[dict[str, Any]]:
    lists = {name: values for name, values in search.items() if not callable(values)}
    for name, values in lists.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise PlanError(f"To search {name}, give a list of values, or a function of a random.Random.")
    if not search or (trials is None and len(lists) < len(search)):
        raise PlanError(
            "search needs lists of values, such as {'learning_rate': [1e-4, 3e-4]}. "
            "If it has a function, pass trials= too."
        )
    combinations = math.prod(map(len, lists.values()))
    if not 0 < (count := combinations if trials is None else trials) <= MAX_TRIALS:
        raise PlanError(f"A sweep has from 1 to {MAX_TRIALS} trials, not {count}. Set trials=.")
    if len(lists) == len(search) and count >= combinations:
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    chance, drawn = random.Random(seed), list[dict[str, Any]]()
    while len(drawn) < count:
        choice = {
            name: each(chance) if callable(each) else chance.choice(each) for name, each in search.items()
        }
        # A grid's points are tried once each, unless its lists repeat a value.
        distinct = math.prod(len(set(map(repr, values))) for values in lists.values())
        if choice not in drawn or len(lists) < len(search) or len(drawn) >= distinct:
            drawn.append(choice)
    return drawn
