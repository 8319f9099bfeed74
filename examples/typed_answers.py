"""Turns bookings into typed rows and questions into intents, before and after a short LoRA tuning."""

import json
from functools import partial

import pandas as pd
from arguments import parse_arguments
from pyspark.sql import functions as F

import sparkloom as sl

# The data: Snips (Coucke et al. 2018) and Banking77 (Casanueva et al. 2020).
arguments = parse_arguments(__doc__, data="the folders snips and banking77")
loom = sl.connect(arguments.remote)
base = loom.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
SCHEMA = "people int, place_type string, city string, time string"


def tuned_on(table, ask, answer):
    data = table.select(ask.alias("ask"), answer.alias("answer"))
    task = sl.CausalLM(prompt="ask", completion="answer")
    lora = sl.LoRA(r=16, target_modules="all-linear")
    return loom.train(base, data, task=task, lora=lora, epochs=1, batch_size=4, learning_rate=2e-3).wait()


def bookings(name, count):
    rows = []
    for booking in json.loads((arguments.data / "snips" / name).read_bytes())["BookRestaurant"][:count]:
        slots = {part.get("entity"): part["text"].strip() for part in booking["data"]}
        size = slots.get("party_size_number")
        people = size and (NUMBERS.index(size) + 1 if size in NUMBERS else int(size))
        truth = (people, *map(slots.get, ("restaurant_type", "city", "timeRange")))
        rows.append(("".join(part["text"] for part in booking["data"]), truth))
    return loom.spark.createDataFrame(rows, f"text string, truth struct<{SCHEMA}>")


def questions(name, count):
    rows = pd.read_csv(arguments.data / "banking77" / name).sample(count, random_state=0)
    return loom.spark.createDataFrame(rows)


def score_bookings(model, ask, table):
    rows = table.select(
        "truth", model.generate(ask, schema=SCHEMA, precision="fp32").value.alias("found")
    ).collect()
    valid = [row for row in rows if row.found is not None]
    fields = sum(a == b for row in valid for a, b in zip(row.truth, row.found, strict=True)) / (4 * len(rows))
    whole = sum(row.truth == row.found for row in valid) / len(rows)
    return f"{len(valid)} of {len(rows)} valid; right: {fields:.1%} of fields, {whole:.1%} of rows"


def score_questions(model, ask, table, intents):
    answer = model.generate(ask, choices=intents, precision="fp32").text
    rows = table.select("category", answer.alias("found")).collect()
    right = sum(row.category == row.found for row in rows) / len(rows)
    return f"{sum(row.found in intents for row in rows)} of {len(rows)} are intents; right: {right:.1%}"


show = partial(print, flush=True)
training, held_out = (
    bookings("train_BookRestaurant_full.json", 320),
    bookings("validate_BookRestaurant.json", 100),
)
shots = [(row.text, row.truth.asDict()) for row in training.head(4)]
system = "Extract the booking as JSON. Use null for what it does not say."
show("Bookings before:", score_bookings(base, sl.prompt("{text}", system=system, examples=shots), held_out))
ask = sl.prompt("{text}", system="Booking")
model = tuned_on(training, ask, F.to_json("truth", {"ignoreNullFields": "false"}))
show("Bookings after:", score_bookings(model, ask, held_out))

training, held_out = questions("train.csv", 1000), questions("test.csv", 300)
intents = sorted(pd.read_csv(arguments.data / "banking77" / "train.csv")["category"].unique())
shots = [(row.text, row.category) for row in training.head(8)]
system = f"Answer with the question's intent, one of: {', '.join(intents)}"
show(
    "Intents before:",
    score_questions(base, sl.prompt("{text}", system=system, examples=shots), held_out, intents),
)
ask = sl.prompt("{text}", system="Intent")
model = tuned_on(training, ask, F.col("category"))
show("Intents after:", score_questions(model, ask, held_out, intents))
