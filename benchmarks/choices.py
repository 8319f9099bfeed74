"""What choosing among 77 intents costs, beside 8 free tokens: python -m benchmarks.choices --data FOLDER"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.serving import stock_server
from benchmarks.speed.work import CHAT_MODEL, PROMPT_NEW_TOKENS, inputs_for

REPEATS = 3


def tuned(loom, data):
    """For a few steps, on questions of the training set. The list of intents would make each step slow."""
    system = {"role": "system", "content": "Answer with the question's intent."}
    rows = [
        {
            "messages": [
                system,
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["label"]},
            ]
        }
        for row in data_sets.banking77(data, "train")[::26]
    ]
    options = {"lora": sl.LoRA(), "epochs": 1, "global_batch_size": 32, "learning_rate": 3e-3, "workers": 1}
    return loom.train(CHAT_MODEL, rows, task=sl.CausalLM(messages="messages"), **options).wait(progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    intents = sorted({row["label"] for row in data_sets.banking77(data, "test")})
    ways = {
        f"{PROMPT_NEW_TOKENS} free tokens": dict.fromkeys(
            ("min_new_tokens", "max_new_tokens"), PROMPT_NEW_TOKENS
        ),
        "`choices`, the text alone": {"choices": intents, "text_only": True},
        "`choices`, with `score`": {"choices": intents},
    }
    print("| Model | Answer | Seconds | Ratio |\n|---|---|---|---|")
    with stock_server("local[2]") as (_, url), sl.connect(url) as loom:
        calls = itertools.count()
        for state, model in {"As published": loom.pretrained(CHAT_MODEL), "Tuned": tuned(loom, data)}.items():
            times = {name: [] for name in ways}
            model.generate(inputs_for("prompt", data, next(calls)), max_new_tokens=2)
            for _, name in itertools.product(range(REPEATS), ways):
                chats, began = inputs_for("prompt", data, next(calls)), time.perf_counter()
                model.generate(chats, **ways[name])
                times[name].append(time.perf_counter() - began)
            medians = [statistics.median(each) for each in times.values()]
            for name, seconds in zip(ways, medians, strict=True):
                print(f"| {state} | {name} | {seconds:.1f} | {seconds / medians[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
