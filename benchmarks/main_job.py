"""The main job on AG News, for any client: python main_job.py URL DATA_FOLDER [ROWS]. Prints the accuracy."""

import csv
import importlib.util
import sys
import tempfile
import warnings

import sparkloom as sl

url, data, *rest = sys.argv[1:]
with open(f"{data}/ag_news/test.csv", newline="", encoding="utf-8") as file:  # noqa: PTH123
    rows = [{"text": f"{title} {body}", "label": int(topic)} for topic, title, body in csv.reader(file)]
warnings.simplefilter("ignore", sl.TrainingWarning)
with sl.connect(url) as loom, tempfile.TemporaryDirectory() as folder:
    model = loom.train(
        "google/bert_uncased_L-2_H-128_A-2",
        rows[: int(rest[0]) if rest else 5600],
        task=sl.TextClassification(),
        epochs=2,
        batch_size=16,
        workers=2,
        optimizer=sl.AdamW(lr=2e-4),
        strategy=sl.FedAvg(),
    ).wait(timeout=1200)
    model.download(folder)
    torch = "with" if importlib.util.find_spec("torch") else "without"
    accuracy = model.evaluate(rows[-2000:])["accuracy"]
    print(f"Python {sys.version.split()[0]} {torch} torch, {sl.__file__}: accuracy {accuracy:.2%}")
