"""The epochs, batch and learning rate of a job whose user left them out, each with its reason.

docs/defaults.md explains the rules, and docs/benchmarks.md measures them against grids.
"""

from __future__ import annotations

import math

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.training.profile import JobProfile

FULL_BATCH = 32
ENOUGH_STEPS = 150
_SMALLER_BATCHES = (16, 8)

_USUAL_EPOCHS = 3
_GENERATION_EPOCHS = 2
_EPOCHS_AT_ONE_EXAMPLE_A_CLASS = 120
_FROM_SCRATCH_EPOCHS_FACTOR = 3
# Epochs past the usual ones stop at this many examples, so that no table makes a job endless.
_MOST_EXAMPLES_SEEN = 150_000

_LR_PER_RELATIVE_WEIGHT = 1.0
_LOWEST_LR, _HIGHEST_LR = 1e-5, 3e-3
_NEW_WEIGHTS_LR_FACTOR = 10
_MOSTLY_FROZEN = 0.1
# Few of a batch's tokens are in entities, so a tagger's steps are noisy. It takes more, and smaller ones.
_TAGGER_STEPS_FACTOR = 2
# torch's own, for Adam.
_PLAIN_LR = 1e-3


def epochs(profile: JobProfile, examples: int) -> tuple[int, str]:
    if profile.generates_text and not profile.from_scratch:
        return _GENERATION_EPOCHS, "a model that writes text soon learns its examples by heart"
    if profile.usual_epochs and not profile.from_scratch:
        return profile.usual_epochs, "the model knows its task, and has no new head to train"
    wanted = _EPOCHS_AT_ONE_EXAMPLE_A_CLASS / math.sqrt(max(1, examples / max(2, profile.classes)))
    reason = f"there are {examples:,} example(s)" + f" of {profile.classes:,} classes" * (profile.classes > 1)
    if profile.from_scratch:
        wanted, reason = wanted * _FROM_SCRATCH_EPOCHS_FACTOR, f"{reason}, and the weights start at random"
    if profile.tags_tokens:
        wanted, reason = wanted * _TAGGER_STEPS_FACTOR, f"{reason}, and a tagger takes smaller steps"
    return max(_USUAL_EPOCHS, round(min(wanted, _MOST_EXAMPLES_SEEN / examples))), reason


def batch(profile: JobProfile, settings: TrainingOptions, examples: int) -> tuple[int, str]:
    """The examples in a forward pass of a single worker. Several workers share them."""
    if profile.in_batch_negatives:
        return FULL_BATCH, "the rest of a batch are each pair's negatives"
    if settings.max_steps:
        return FULL_BATCH, "max_steps fixes the number of steps"
    seen = settings.epochs * examples / settings.gradient_accumulation_steps
    if seen / FULL_BATCH >= ENOUGH_STEPS:
        return FULL_BATCH, "the data gives enough steps"
    size = next((each for each in _SMALLER_BATCHES if seen / each >= ENOUGH_STEPS), _SMALLER_BATCHES[-1])
    return size, f"a larger one would leave fewer than {ENOUGH_STEPS} steps"


def learning_rate(profile: JobProfile) -> tuple[float, str]:
    """For optimizers that, like Adam, move each weight by about the learning rate at every step.

    The moves of a layer's inputs add up, so a wider layer needs smaller ones (Yang et al. 2022, "Tensor
    Programs V"), and they count relative to the weights that are there.
    """
    if (weights := profile.weights) is None:
        return _PLAIN_LR, "the model has no weight matrices to go by"
    lr = max(_LOWEST_LR, _LR_PER_RELATIVE_WEIGHT * weights.magnitude / weights.width)
    reason = f"the model's layers are {weights.width:,} wide, with weights of about {weights.magnitude:.2g}"
    if method := _needs_more(profile, weights.trained_share):
        lr, reason = lr * _NEW_WEIGHTS_LR_FACTOR, f"{reason}, and {method} needs a higher rate"
    if profile.tags_tokens:
        lr, reason = lr / _TAGGER_STEPS_FACTOR, f"{reason}, and a tagger takes smaller steps"
    if profile.lr_factor != 1:
        lr, reason = lr * profile.lr_factor, f"{reason}, and this task takes {profile.lr_factor:g} of that"
    # Rounded, so that the last digits of a sum on another machine do not change the job.
    return float(f"{min(lr, _HIGHEST_LR):.1e}"), reason


def _needs_more(profile: JobProfile, trained_share: float) -> str | None:
    if profile.lora:
        return "LoRA"
    if profile.from_scratch:
        return "training from scratch"
    return "a model that is mostly frozen" if trained_share < _MOSTLY_FROZEN else None
