"""Do more workers give a worse model? Run: python -m benchmarks.quality --data FOLDER"""

import argparse
import statistics
import tempfile
from pathlib import Path

import sparkloom as sl
from benchmarks.quality.problems import PROBLEMS, save_pruned_model
from benchmarks.quality.results import add_run, read_runs
from benchmarks.quality.simulation import simulate, use_one_quiet_thread

# With no strategy, a gang gets just what AllReduce() does on these problems, and waves what DiLoCo() does.
STRATEGIES = {
    "FedAvg": sl.FedAvg(),
    "FedAdam": sl.FedAdam(),
    "DiLoCo": sl.DiLoCo(),
    "AllReduce": sl.AllReduce(),
}
SET_UPS = {
    "1 worker": {"workers": 1, "gang": True},
    **{
        f"{workers}, {name}": {"workers": workers, "gang": True, "strategy": strategy}
        for name, strategy in STRATEGIES.items()
        for workers in (2, 8)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="without it, only prints the results so far")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--results", type=Path, default=Path("build/quality.jsonl"), help="runs in it are not redone"
    )
    arguments = parser.parse_args()
    use_one_quiet_thread()
    for seed in range(arguments.seeds if arguments.data else 0):
        for name in arguments.problems:
            _run_missing(name, seed, arguments.set_ups, arguments.data, arguments.results)
    _report(arguments.problems, read_runs(arguments.results))


def _run_missing(name: str, seed: int, set_ups: list[str], data: Path, results: Path) -> None:
    done = {run["set_up"] for run in read_runs(results) if (run["problem"], run["seed"]) == (name, seed)}
    if not (missing := [set_up for set_up in set_ups if set_up not in done]):
        return
    problem = PROBLEMS[name]
    training, test = problem.rows(data)
    options = {
        "task": problem.task,
        "epochs": problem.epochs,
        "optimizer": sl.AdamW(lr=problem.lr),
        "seed": seed,
    }
    with tempfile.TemporaryDirectory() as model:
        save_pruned_model(training + test, Path(model))
        for set_up in missing:
            measured = simulate(Path(model), training, test, **options, **SET_UPS[set_up])
            add_run(results, {"problem": name, "set_up": set_up, "seed": seed, **measured})


def _report(names: list[str], runs: list[dict]) -> None:
    """Each cell has the mean, and the score of each seed."""
    print("| Workers and strategy |", *(f"{name}, {PROBLEMS[name].metric} |" for name in names))
    print("|---" * (1 + len(names)) + "|")
    for set_up in SET_UPS:
        print(f"| {set_up} |", *(f"{_cell(name, set_up, runs)} |" for name in names))


def _cell(name: str, set_up: str, runs: list[dict]) -> str:
    metric = PROBLEMS[name].metric
    mine = [run for run in runs if (run["problem"], run["set_up"]) == (name, set_up)]
    scores = [run[metric] * (1 if metric == "perplexity" else 100) for run in mine]
    if not scores:
        return ""
    return f"{statistics.mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"


if __name__ == "__main__":
    main()
