"""The E2E data set: facts about a restaurant, and a description of it (Novikova, Dušek and Rieser 2017)."""

from pathlib import Path

import pandas as pd

FILES = "E2E's devset.csv"


def read_restaurants(folder: Path, *, training: int, held_out: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One description for each set of facts, so that no held-out facts are trained on."""
    pairs = pd.read_csv(folder / "devset.csv").sample(frac=1, random_state=0).drop_duplicates("mr")
    return pairs[held_out:][:training], pairs[:held_out]
