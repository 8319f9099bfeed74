"""Each strategy on two real workers. Run alone: python -m benchmarks.strategies --data FOLDER"""

import argparse
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import sparkloom as sl
from benchmarks.quality.problems import PROBLEMS, save_pruned_model
from benchmarks.serving import stock_server

SET_UPS = {
    "The default on a gang: `AllReduce()`": {"exchange": "gang"},
    "The default in waves: `DiLoCo()`": {"exchange": "waves"},
    "`DiLoCo()`": {"strategy": sl.DiLoCo()},
    '`DiLoCo(compression="int8")`': {"strategy": sl.DiLoCo(compression="int8")},
    "`FedAdam()`": {"strategy": sl.FedAdam()},
    "`FedAvg()`": {"strategy": sl.FedAvg()},
    "`FedAvg(sync_every=32)`": {"strategy": sl.FedAvg(sync_every=32)},
    '`FedAvg(sync_every="epoch")`': {"strategy": sl.FedAvg(sync_every="epoch")},
}


@dataclass(frozen=True)
class Costs:
    """Of a whole job, for one worker."""

    compute_seconds: float
    exchange_seconds: float
    sent_bytes: int
    exchanges: int


def costs_of(job: sl.Job) -> Costs:
    history = job.history()
    totals = (
        sum(each[name] for each in history)
        for name in ("compute_seconds", "exchange_seconds", "bytes_exchanged")
    )
    return Costs(*totals, history[-1]["step"] if "allreduce" in job.settings["strategy"] else len(history))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    problem = PROBLEMS["banking77"]
    training, test = problem.rows(parser.parse_args().data)
    usual = {"task": problem.task, "workers": 2, "learning_rate": problem.lr, "seed": 0}
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with (
        tempfile.TemporaryDirectory() as folder,
        stock_server("local[2]", "spark.sparkloom.allowedRoots=" + folder) as (_, url),
        sl.connect(url) as loom,
    ):
        save_pruned_model(training + test, Path(folder))
        model = Path(folder).as_uri()
        loom.train(model, training, max_steps=2, **usual).wait(progress=False)
        print("| Strategy | Accuracy | Exchanges | MB sent | Seconds | In compute | In exchange |")
        print("|---" * 7 + "|")
        for name, options in SET_UPS.items():
            began = time.perf_counter()
            job = loom.train(model, training, epochs=problem.epochs, **usual, **options)
            trained = job.wait(progress=False)
            seconds, cost = time.perf_counter() - began, costs_of(job)
            print(
                f"| {name} | {100 * trained.evaluate(test)['accuracy']:.1f} | {cost.exchanges:,} | "
                f"{cost.sent_bytes / 1e6:,.0f} | {seconds:.1f} | {cost.compute_seconds:.1f} | "
                f"{cost.exchange_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
