"""What a schema adds to the time of a generated token: python -m benchmarks.schema --data FOLDER"""

import argparse
import statistics
import time
from pathlib import Path

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.serving import stock_server
from benchmarks.speed.work import CHAT_MODEL

# No answer ends within the limit, so both ways write the same number of tokens in the same batches.
TOKENS = 32
SCHEMA = ", ".join(
    f"{name} string" for name in ("topic", "summary", "mood", "reply", "reason", "advice", "note")
)
WAYS = {"free": {"min_new_tokens": TOKENS}, "with a schema": {"schema": SCHEMA}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    texts = [row["text"] for row in data_sets.banking77(parser.parse_args().data, "test")[::48]][:64]
    with stock_server("local[2]") as (_, url), sl.connect(url) as loom:
        model, times = loom.pretrained(CHAT_MODEL), {name: [] for name in WAYS}
        usual = {"system": "Describe the question in JSON.", "max_new_tokens": TOKENS, "precision": "fp32"}
        for _ in range(4):
            for name, options in WAYS.items():
                began = time.perf_counter()
                answers = model.generate(texts, token_ids=True, **usual, **options)
                times[name].append(
                    (time.perf_counter() - began) / sum(len(each["token_ids"]) for each in answers)
                )
    # The first turn warms up.
    free, guided = (statistics.median(each[1:]) * 1000 for each in times.values())
    print(
        f"A token takes {free:.2f} ms freely, and {guided:.2f} ms with a schema: {guided / free:.2f} times."
    )


if __name__ == "__main__":
    main()
