"""A LoRA job's time outside its steps, in turns with a commit's. Run alone, with --data FOLDER."""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import sparkloom as sl
from benchmarks.serving import stock_server
from benchmarks.speed.work import CHAT_MODEL, LORA_LR, WARM_UP_ROWS, WHOLE_BATCH, WORKERS, inputs_for
from tests.upgrade.trees import LAST_RELEASE, WORKING_TREE, python_path, unpacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--against", metavar="COMMIT", default=LAST_RELEASE[:7])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--contender", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        return _run_jobs(inputs_for("lora", arguments.data, 0))
    command = [sys.executable, "-m", __spec__.name, "--contender", f"--data={arguments.data.resolve()}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    (WORKING_TREE / "build").mkdir(exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context((WORKING_TREE / "build" / "outside_steps.log").open("w"))
        contenders = []
        for tree in (WORKING_TREE, stack.enter_context(unpacked(arguments.against))):
            environment = {**os.environ, "PYTHONPATH": python_path(tree)}
            process = subprocess.Popen(command, cwd=WORKING_TREE, env=environment, stderr=log, **pipes)
            contenders.append(stack.enter_context(process))
            # The first job starts the Python workers, and fetches the model.
            _turn(process, WARM_UP_ROWS)
        turns = [[_turn(each, arguments.rows) for each in contenders] for _ in range(arguments.repeats)]
    print(f"| seconds | now | at {arguments.against} | ratio | each turn's ratio |\n" + "|---" * 5 + "|")
    for name in ("outside the steps", "in the steps"):
        now, before = (statistics.median(turn[side][name] for turn in turns) for side in range(2))
        ratios = " ".join(f"{ours[name] / theirs[name]:.2f}" for ours, theirs in turns)
        print(f"| {name} | {now:.2f} | {before:.2f} | {now / before:.2f} | {ratios} |")


def _turn(contender: subprocess.Popen, rows: int) -> dict[str, float]:
    print(rows, file=contender.stdin, flush=True)
    if not (answer := contender.stdout.readline()):
        sys.exit("A job failed; see build/outside_steps.log")
    whole, steps = map(float, answer.split())
    return {"outside the steps": whole - steps, "in the steps": steps}


def _run_jobs(chats: list[dict]) -> None:
    """One for each line of the input, which gives its number of rows."""
    warnings.simplefilter("ignore", sl.TrainingWarning)
    settings = {"epochs": 1, "global_batch_size": WHOLE_BATCH, "workers": WORKERS, "warmup_steps": 0}
    settings |= {"task": sl.CausalLM(messages="messages"), "lora": sl.LoRA(), "learning_rate": LORA_LR}
    with stock_server(f"local[{WORKERS}]") as (_, url), sl.connect(url) as loom:
        for line in sys.stdin:
            began = time.perf_counter()
            job = loom.train(CHAT_MODEL, chats[: int(line)], **settings)
            job.wait(progress=False)
            whole = time.perf_counter() - began
            steps = sum(each["compute_seconds"] + each["exchange_seconds"] for each in job.history())
            print(whole, steps, flush=True)


if __name__ == "__main__":
    main()
