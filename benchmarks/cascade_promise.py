"""How often whole cascades break their promise, on made-up vectors: python -m benchmarks.cascade_promise"""

import argparse
from functools import cache

import numpy as np

from tests.server.cascade.simulation import finish, teach
from tests.server.cascade.test_learning import USUAL, groups

ROWS, CLASSES = 2000, 4


def good(seed):
    return *groups(ROWS, seed, spread=0.8), None


def useless(seed):
    return *groups(ROWS, seed, noise=1), None


@cache
def earlier_student():
    return teach(*groups(4000, 10**6), CLASSES, USUAL, 0).lesson.student


def confidently_wrong(seed):
    """An earlier student meets a large model that has changed its mind about the clearest rows of a class."""
    vectors, truth = groups(ROWS, seed)
    return vectors, np.where(vectors[:, 0] > 2.3, 1, truth), earlier_student()


def sorted_rows(seed):
    """By class. Nothing in their vectors shows that the last rows get another."""
    vectors, truth = groups(ROWS, seed)
    order = np.argsort(truth, kind="stable")
    return vectors[order], np.where(np.arange(ROWS) < 0.93 * ROWS, truth[order], 0), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    cases = {case.__name__: case for case in (good, useless, confidently_wrong, sorted_rows)}
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    arguments = parser.parse_args()
    seeds = range(arguments.runs)
    print("| Case | Runs below 95% | Mean agreement | Calls spared |\n|---|---|---|---|")
    for case in map(cases.get, arguments.cases):
        found = []
        for seed in seeds:
            vectors, truth, earlier = case(seed)
            outcome = finish(
                vectors, truth, teach(vectors, truth, CLASSES, USUAL, seed, earlier), USUAL, seed
            )
            found.append((outcome.agreement < USUAL.agreement, outcome.agreement, outcome.spared))
        broken, agreement, spared = np.sum(found, axis=0)
        cells = f"{broken:.0f} | {agreement / len(seeds):.1%} | {spared / len(seeds):.1%}"
        print(f"| {case.__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
