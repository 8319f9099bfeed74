"""Adapters of one base in turn, beside the base alone. Run alone: python -m benchmarks.adapters --data FOLDER

One adapter is trained, and the others are copies of it with other values. Both sides get the same queries,
each with new chats. Memory is what a new runner holds by itself, mapped weights included.
"""

import argparse
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import psutil
import safetensors.torch
import torch

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.speed.work import CHAT_MODEL
from sparkloom_server.coordinator.tenancy.namespace import FILES, Namespaces
from sparkloom_server.models.model_folder import ADAPTER_WEIGHTS
from sparkloom_server.store.store import Store
from tests.servers import serving

# The JVM as it is deployed, and not as tests trim it.
_CONF = {"spark.driver.extraJavaOptions": ""}
_NAME, _NEW_TOKENS = "tuned", 8
_FIGURES = (
    "Seconds of the first turn, which loads them",
    "The runner's CPU seconds in it",
    "Megabytes",
    "Seconds of the next turn",
    "The runner's CPU seconds in it",
)


def train_one(server, data):
    with sl.connect(server.url) as loom:
        options = {"task": sl.CausalLM(messages="messages", max_length=128), "max_steps": 4, "batch_size": 4}
        job = loom.train(CHAT_MODEL, data_sets.instructions(data)[:16], name=_NAME, lora=sl.LoRA(), **options)
        job.wait(progress=False)


def add_copies(store, count):
    """While no server has the store."""
    [namespace] = Namespaces(store).every()
    [record] = namespace.named_models()
    namespace.owner, spec = record.owner, record.model_spec
    print(f"The adapter has {spec.files[ADAPTER_WEIGHTS].size / 1e6:.1f} MB,", end=" ")
    print(f"and predicts in {spec.folder(store).config['dtype']} unless --precision is given.")
    factors = safetensors.torch.load(store.get(spec.files[ADAPTER_WEIGHTS]))
    for _ in range(count):
        changed = {name: each * (0.5 + torch.rand_like(each)) for name, each in factors.items()}
        file = store.put(namespace.new_folder(FILES), safetensors.torch.save(changed))
        other = replace(spec, files=spec.files | {ADAPTER_WEIGHTS: file})
        namespace.publish(msgspec.structs.replace(record, id=uuid.uuid4().hex, model_spec=other))


def timed(server, model, chats, options):
    """A query's seconds, and the runner's CPU seconds."""

    def used():
        return sum(sum(each.cpu_times()[:2]) for each in server.model_processes()[1:])

    before, began = used(), time.perf_counter()
    assert None not in model.predict(chats, **options)
    return np.array([time.perf_counter() - began, used() - before])


def first_turn(server, models, queries, options):
    """In a new runner. Also gives its megabytes."""
    for runner in (runners := server.model_processes()[1:]):
        runner.kill()
    psutil.wait_procs(runners, 10)
    seconds = sum(timed(server, *each, options) for each in zip(models, queries, strict=True))
    return *seconds, server.model_processes()[1].memory_full_info().uss / 1e6


def measure(server, base, adapters, turns, options):
    """A row for each of `_FIGURES`, with the base's and the adapters'."""
    first = [first_turn(server, models, turns[0], options) for models in ([base] * len(adapters), adapters)]
    base.predict(turns[0][0], **options)
    # Query by query, so that a change in the machine's speed meets both alike.
    later = sum(
        np.array([timed(server, model, chats, options) for model in (base, adapter)])
        for adapter, chats in zip(adapters, turns[1], strict=True)
    )
    return np.hstack([first, later]).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--adapters", type=int, default=20)
    parser.add_argument("--rows", type=int, default=4, help="of each query")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    count, rows = arguments.adapters, data_sets.banking77(arguments.data, "train")
    chats = ([{"role": "user", "content": row["text"]}] for row in rows)
    turns = [[[next(chats) for _ in range(arguments.rows)] for _ in range(count)] for _ in range(2)]
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "precision": arguments.precision}
    # The reporter writes its last counts a moment after the server has stopped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"master": "local[1]", "conf": _CONF, "env": {"SPARKLOOM_CACHE": f"{folder}/cache"}}
        with serving(folder, **settings) as server:
            train_one(server, arguments.data)
        add_copies(Store(str(server.store)), count - 1)
        with serving(folder, **settings) as server, sl.connect(server.url) as loom:
            base = loom.pretrained(CHAT_MODEL)
            adapters = [loom.model(f"{_NAME}:{number + 1}") for number in range(count)]
            base.predict(turns[0][0], **options)
            runs = np.array(
                [measure(server, base, adapters, turns, options) for _ in range(arguments.repeats)]
            )
    ratios = np.median(runs[..., 1] / runs[..., 0], 0)
    for name, (alone, tuned), ratio in zip(_FIGURES, np.median(runs, 0), ratios, strict=True):
        print(f"{name}: the base {alone:.1f}, and {count} adapters {tuned:.1f} ({ratio:.2f})")


if __name__ == "__main__":
    main()
