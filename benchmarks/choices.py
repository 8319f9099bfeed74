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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    intents = sorted({row["label"] for row in data_sets.banking77(data, "test")})
    ways = {
        f"{PROMPT_NEW_TOKENS} free tokens": {"max_new_tokens": PROMPT_NEW_TOKENS},
        "`choices`, the text alone": {"choices": intents, "text_only": True},
        "`choices`, with `score`": {"choices": intents},
    }
    print("| Precision | Answer | Seconds | Ratio |\n|---|---|---|---|")
    with stock_server("local[2]") as (_, url), sl.connect(url) as loom:
        model, calls = loom.pretrained(CHAT_MODEL), itertools.count()
        for precision in ("fp32", "bf16"):
            times = {name: [] for name in ways}
            model.generate(inputs_for("prompt", data, next(calls)), max_new_tokens=2, precision=precision)
            for _, name in itertools.product(range(REPEATS), ways):
                chats, began = inputs_for("prompt", data, next(calls)), time.perf_counter()
                model.generate(chats, precision=precision, **ways[name])
                times[name].append(time.perf_counter() - began)
            medians = [statistics.median(each) for each in times.values()]
            for name, seconds in zip(ways, medians, strict=True):
                print(f"| {precision} | {name} | {seconds:.1f} | {seconds / medians[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
