"""Writing text, for causal and for encoder-decoder models.

`settings` checks the options, `drafts` picks tokens and decides when a sequence ends, and one of two
loops runs the model: `running_batch`, where it fits, or else transformers' own, in `fixed_batches`.
"""

from sparkloom_server.tasks.generation.predictor import Prompts, generation_predictor
from sparkloom_server.tasks.generation.settings import DECODING_OPTIONS

__all__ = ["DECODING_OPTIONS", "Prompts", "generation_predictor"]
