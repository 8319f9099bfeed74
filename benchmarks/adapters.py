"""Adapters of one base in turn, beside the base alone. Run alone: python -m benchmarks.adapters --data FOLDER

One adapter is trained, and the others are copies of it with other values. Both sides get the same queries,
each with new prompts, in a new runner. Memory is what that runner holds by itself, mapped weights included.
"""

import argparse
import statistics
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import msgspec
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
    *("Seconds of the first turn, which loads them", "The runner's CPU seconds in it"),
    *("Seconds of the second turn", "The runner's CPU seconds in it"),
    "Megabytes",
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


def in_new_runner(server, models, turns, options):
    """The figures that `_FIGURES` names."""
    runners = server.model_processes()[1:]
    for runner in runners:
        runner.kill()
    psutil.wait_procs(runners, 10)
    seconds, used = [], 0.0
    for queries in turns:
        began = time.perf_counter()
        for model, prompts in zip(models, queries, strict=True):
            assert None not in model.predict(prompts, **options)
        ended, [_, runner] = time.perf_counter(), server.model_processes()
        seconds += [ended - began, sum(runner.cpu_times()[:2]) - used]
        used += seconds[-1]
    return *seconds, runner.memory_full_info().uss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--adapters", type=int, default=20)
    parser.add_argument("--rows", type=int, default=4, help="of each query")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    count, texts = arguments.adapters, (row["text"] for row in data_sets.banking77(arguments.data, "train"))
    turns = [[[next(texts) for _ in range(arguments.rows)] for _ in range(count)] for _ in range(2)]
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "precision": arguments.precision}
    # The reporter writes its last counts a moment after the server has stopped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"master": "local[1]", "conf": _CONF, "env": {"SPARKLOOM_CACHE": f"{folder}/cache"}}
        with serving(folder, **settings) as server:
            train_one(server, arguments.data)
        add_copies(Store(str(server.store)), count - 1)
        with serving(folder, **settings) as server, sl.connect(server.url) as loom:
            base = loom.pretrained(CHAT_MODEL)
            sides = ([base] * count, [loom.model(f"{_NAME}:{number + 1}") for number in range(count)])
            base.predict(turns[0][0], **options)
            runs = [
                [in_new_runner(server, models, turns, options) for models in sides]
                for _ in range(arguments.repeats)
            ]
    for index, name in enumerate(_FIGURES):
        pairs = [(alone[index], tuned[index], tuned[index] / alone[index]) for alone, tuned in runs]
        alone, tuned, ratio = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: the base {alone:.1f}, and {count} adapters {tuned:.1f} ({ratio:.2f})")


if __name__ == "__main__":
    main()
