"""How near two contenders' outputs are."""

import numpy as np


def agreement(outputs: list, others: list) -> str:
    if isinstance(outputs[0], list):
        ours, theirs = (
            np.array(each) / np.linalg.norm(each, axis=1, keepdims=True) for each in (outputs, others)
        )
        return f"cosine {(ours * theirs).sum(1).mean():.4f}"
    # transformers shows the comma or full stop that ended a text, and Sparkloom does not.
    plain = [
        [each.rstrip(",.") if isinstance(each, str) else each for each in side] for side in (outputs, others)
    ]
    return f"{np.mean([one == other for one, other in zip(*plain, strict=True)]):.2%} equal"
