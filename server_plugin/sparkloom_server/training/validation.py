"""Evaluating the averaged model, each replica on its share of the validation examples."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from sparkloom_server.evaluation.tallies import Tally, add_tallies, tally_examples
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import StoredTable, TableReader, share, spans
from sparkloom_server.training.data.encoding_ahead import AheadReader
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.run import Run

log = logging.getLogger(__name__)

# How many, and one in how many of them a first look takes. A language model's rows have many targets each.
_SAMPLED_ROWS, _SAMPLED_TEXTS = (128, 4), (16, 4)


@torch.no_grad()
def tally_share(store: Store, run: Run, model: TrainingModel, part: int, parts: int) -> Tally:
    model.module.eval()
    tallies = (
        tally_examples(model.task, model.engine, table) for table in validation_share(store, run, part, parts)
    )
    return model.run(lambda: add_tallies(model.task, tallies))


def validation_share(store: Store, run: Run, part: int, parts: int) -> Iterator[pa.Table]:
    if run.unencoded and run.unencoded.marks:
        examples = AheadReader(store, run.examples, run.unencoded, run.model_spec, slice(0, None, 1))
        yield from examples.validation_blocks(part, parts)
    elif run.validation:
        reader = TableReader(store, run.validation)
        for number, first, last in spans(reader.block_rows, *share(reader.rows, part, parts)):
            yield reader.block(number)[first:last]


@torch.no_grad()
def tally_sample(
    store: Store, rows: StoredTable, model: TrainingModel, part: int, parts: int, *, first_look: bool
) -> Tally:
    """Of a share of a few training rows, for a job without validation data. Empty if that fails.

    A first look takes some of those rows, and the second all the others.
    """
    task = getattr(model.task, "unhooked", model.task)
    most, stride = _SAMPLED_TEXTS if task.generates_text else _SAMPLED_ROWS
    model.module.eval()
    try:
        block = TableReader(store, rows).block(0)
        sampled = np.linspace(0, len(block) - 1, min(len(block), most)).astype(int)
        picked = sampled[(np.arange(len(sampled)) % stride == 0) == first_look][part::parts]
        if not len(picked):
            return {}
        examples = task.encode_for_evaluation(block.take(picked)).examples
        return model.run(lambda: tally_examples(task, model.rough_engine, examples))
    except Exception:
        # The user asked for no evaluation, so its failure must not cost them the model.
        log.exception("Evaluating a sample of the training rows")
        return {}
