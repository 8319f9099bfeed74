"""The calls that a cascade spares, beside BARGAIN: python -m benchmarks.cascade --data FOLDER

The data's labels stand in for the large model. Some jobs for each data set go through Spark, to an endpoint
that counts its calls. Further runs call the job's own functions in this process, on vectors that are made
once. It needs `pip install bargain`. Nothing is timed.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from BARGAIN import BARGAIN_A, Oracle, Proxy

import sparkloom as sl
from benchmarks.data_sets import ag_news, banking77
from sparkloom_server.cascade.certificate import Promise, allowed
from sparkloom_server.cascade.fitting import fit
from sparkloom_server.cascade.learning import Outlook, risks
from tests.served import saying, serving_model
from tests.server.cascade.simulation import finish, teach
from tests.servers import TRUSTING, serving

MODEL, RANDOM_LABELS = "sentence-transformers/all-MiniLM-L6-v2", 200
DATA_SETS = {"ag_news": ag_news, "banking77": lambda data: banking77(data, "train") + banking77(data, "test")}
# The thresholds that BARGAIN tries: its default, and finer steps.
THRESHOLDS = (20, 100)


def through_spark(name, texts, labels, agreement, seed):
    # An endpoint sees only the text, so it gives one answer for texts that occur twice.
    answers = dict(zip(texts, labels, strict=True))
    with serving_model() as served, tempfile.TemporaryDirectory() as folder:
        served.reset(answer=lambda call: saying(call, json.dumps({"answer": answers.get(call.text)})))
        conf = {"spark.sparkloom.endpoint.big.url": served.url, "spark.sparkloom.endpoint.big.model": "large"}
        with serving(folder, conf=TRUSTING | conf) as server, sl.connect(server.url) as loom:
            rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
            asking = {"template": "{text}", "choices": sorted(set(labels)), "agreement": agreement}
            job = loom.score("endpoint:big", rows, to=Path(folder, "out"), key="id", seed=seed, **asking)
            output = job.wait(progress=False).select("id", "prediction.text").collect()
            assert sorted(row.id for row in output) == list(range(len(texts)))
            right = sum(row.text == answers[texts[row.id]] for row in output)
            calls = len(served.calls)
            print(
                f"{name}: {calls:,} calls, {1 - calls / len(rows):.1%} spared, {right / len(rows):.1%} agree"
            )
            print(job.report(), flush=True)


def embedded(texts, file):
    if not file.exists():
        from sentence_transformers import SentenceTransformer

        np.save(file, SentenceTransformer(MODEL).encode(texts))
    return np.load(file)


def with_bargain(probe, taught, vectors, truth, agreement, thresholds, seed):
    """The share of calls spared, and the agreement. The rows that taught the student earn it mistakes too."""
    rest = np.delete(np.arange(len(truth)), taught)
    logits, answers = probe.logits(vectors[rest]), truth[rest]
    guesses, sure = logits.argmax(axis=1), 1 - risks(logits, Outlook(0, 0))
    proxy, oracle = Proxy(verbose=False, max_workers=1), Oracle(verbose=False, max_workers=1)
    proxy.proxy_func = lambda row: (guesses[row], sure[row])
    oracle.oracle_func = lambda row, guess: (guess == answers[row], answers[row])
    target = 1 - allowed(agreement, len(truth)) / len(rest)
    process = BARGAIN_A(proxy, oracle, target, Promise(agreement).doubt, thresholds, False, seed).process
    mistakes = np.sum(process(list(range(len(rest)))) != answers)
    return (len(rest) - oracle.get_number_preds()) / len(truth), 1 - mistakes / len(truth)


def in_process(name, vectors, labels, agreement, seeds):
    classes, truth = np.unique(labels, return_inverse=True)
    promise, runs = Promise(agreement), defaultdict(list)
    for seed in range(seeds):
        teaching = teach(vectors, truth, len(classes), promise, seed)
        outcome = finish(vectors, truth, teaching, promise, seed)
        runs["Sparkloom"].append((outcome.spared, outcome.agreement))
        some, rest = np.split(np.random.default_rng(seed).permutation(len(truth)), [RANDOM_LABELS])
        students = {
            "our student": (teaching.lesson.student.probe, teaching.asked),
            "random labels": (fit(vectors[some], truth[some], vectors[rest], len(classes), seed), some),
        }
        for kind, student in students.items():
            for thresholds in THRESHOLDS:
                found = with_bargain(*student, vectors, truth, agreement, thresholds, seed)
                runs[f"BARGAIN, {kind}, M={thresholds}"].append(found)
    for way, found in runs.items():
        spared, agreed = np.array(found).T
        cells = f"{spared.mean():.1%} ({spared.min():.1%} to {spared.max():.1%}) | {agreed.min():.1%}"
        print(f"| {name} | {agreement} | {way} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=list(DATA_SETS), default=list(DATA_SETS))
    parser.add_argument("--parts", nargs="+", choices=["spark", "seeds"], default=["spark", "seeds"])
    parser.add_argument(
        "--agreements", type=float, nargs="+", default=[0.95, 0.9], help="Spark has the first"
    )
    parser.add_argument("--jobs", type=int, default=5, help="the seeds that go through Spark")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--vectors", type=Path, help="a folder in which to keep them for the next run")
    arguments = parser.parse_args()
    for name in arguments.sets:
        rows = DATA_SETS[name](arguments.data)
        texts, labels = [row["text"] for row in rows], [str(row["label"]) for row in rows]
        for seed in range(arguments.jobs) if "spark" in arguments.parts else ():
            through_spark(name, texts, labels, arguments.agreements[0], seed)
        if "seeds" in arguments.parts:
            with tempfile.TemporaryDirectory() as folder:
                vectors = embedded(texts, Path(arguments.vectors or folder, f"{name}.npy"))
            print("| Data | Agreement | Way | Calls spared | Least agreement |\n" + "|---" * 5 + "|")
            for agreement in arguments.agreements:
                in_process(name, vectors, labels, agreement, arguments.seeds)


if __name__ == "__main__":
    main()
