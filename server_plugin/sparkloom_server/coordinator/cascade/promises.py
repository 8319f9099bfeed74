"""The classes that a cascade chooses among, and what it promises about them."""

from __future__ import annotations

import json

import pyarrow as pa

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.cascades_pb2 import Cascade, Recall
from sparkloom_server.cascade.certificate import Promise
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.tasks.labels import Labels


def require_shares(plan: Cascade) -> None:
    """The rules for values overlook a field that is 0."""
    if not all((plan.agreement, *(each.recall for each in plan.recall))):
        raise PlanError("agreement and recall must be between 0 and 1, not 0.")


def promise_of(plan: Cascade, labels: Labels) -> Promise:
    recall = {_number_of(each, labels): each.recall for each in plan.recall}
    if len(recall) < len(plan.recall):
        raise PlanError("recall names a class twice.")
    return Promise(plan.agreement, plan.confidence or Promise.confidence, recall)


def classes_of(scoring: Scoring) -> Labels:
    kind, choices = scoring.arrow_schema.field(OUTPUT_COLUMN).type, scoring.options.choices
    labels = Labels(list(choices), "string") if choices else scoring.model_spec.labels
    if not labels or not (choices or ("label" in kind.names and not pa.types.is_nested(kind["label"].type))):
        raise PlanError(
            "agreement needs a model that gives each row one class: a classifier, a zero-shot model, or a "
            "language model with choices."
        )
    if len(labels) < 2:
        raise PlanError("agreement needs two or more classes to choose from.")
    if scoring.options.logits:
        raise PlanError("A student's logits are not the large model's. Leave out logits, or agreement.")
    return labels


def _number_of(recall: Recall, labels: Labels) -> int:
    try:
        label = json.loads(recall.label)
    except ValueError:
        raise PlanError(f"A class of recall must be sent as JSON, not as {recall.label!r:.200}.") from None
    text = label if isinstance(label, str) else json.dumps(label)
    values = [each if isinstance(each, str) else json.dumps(each) for each in labels.values]
    # A choice may begin with the space that follows a prompt.
    for spell in (str, str.strip, lambda each: each.strip().casefold()):
        for names in (values, labels.names):
            if len(found := [n for n, name in enumerate(names) if spell(name) == spell(text)]) == 1:
                return found[0]
    raise PlanError(
        f"recall names {label!r:.200}, which is none of the classes. {suggest(text, labels.names)}"
    )
