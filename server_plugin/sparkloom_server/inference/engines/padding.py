"""Keeping a row's output free of its batch and of earlier calls, where an attention mask is not enough."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from sparkloom_server.models import positions
from sparkloom_server.models.batching import Batch

TOKEN_INPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids"})

_BLOCK_SPARSE = ("big_bird", "bigbird_pegasus")
# They mix positions outside attention: by convolution, pooling, a Fourier transform or landmarks.
_READ_PADDING = {
    *("canine", "convbert", "fnet", "funnel", "mobilebert", "mra", "nystromformer", "reformer", "yoso"),
    *_BLOCK_SPARSE,
    # It takes padding only on the left.
    "cpmant",
}


def reads_padding(model: Any) -> bool:
    """Not in training, where a pass for each length would cost far more than this little noise does."""
    return _model_type(model) in _READ_PADDING and not model.training


def _feels_padding(model: Any) -> bool:
    """Padding changes the last bit of attention's sums, which int8's rounding makes as large as its error."""
    return reads_padding(model) or getattr(model, "rounds_activations", False)


def needs_passes(model: Any, inputs: Batch) -> bool:
    """Whether a row's output could depend on the width of this batch."""
    tensors = {name for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    if not {"input_ids", "attention_mask"} <= tensors <= TOKEN_INPUTS | {"decoder_input_ids"}:
        return False
    if _feels_padding(model):
        return True
    # What a user's own module returns may not have a row for each input.
    if not type(model).__module__.startswith(("transformers", "peft")):
        return False
    # Shards train on different rows, and must all make the same number of passes.
    if model.training and getattr(model, "is_in_shards", False):
        return False
    steady = positions.steady_length(getattr(model, "config", None))
    return inputs["input_ids"].shape[-1] > steady


def length_key(model: Any, length: int) -> int:
    """Rows whose lengths have the same key may share a pass."""
    return length if _feels_padding(model) else positions.frequency_key(model.config, length)


def start_afresh(model: Any, width: int = 0) -> None:
    """Undoes what earlier passes have changed in the model, before one over `width` tokens."""
    positions.forget_frequencies(model)
    # Qwen2-VL and its kin keep how far the last prompts' images have shifted their positions.
    if hasattr(getattr(model, "base_model", None), "rope_deltas"):
        model.base_model.rope_deltas = None
    if _model_type(model) in _BLOCK_SPARSE and not model.training:
        # After one short text, BigBird would keep full attention for good.
        config = model.config
        if width > (5 + 2 * config.num_random_blocks) * config.block_size and not config.is_decoder:
            encoder = model.get_encoder() if config.is_encoder_decoder else model.base_model
            encoder.set_attention_type(config.attention_type)


def passes(
    model: Any, inputs: Batch, keys: torch.Tensor | None = None
) -> Iterator[tuple[torch.Tensor, Batch]]:
    """The numbers and the inputs of the rows of each pass. Run each before taking the next."""
    lengths = _lengths(inputs)
    if keys is None:
        keys = lengths.new_tensor([length_key(model, length) for length in lengths.tolist()])
    for key in keys.unique():
        rows = torch.where(keys == key)[0]
        width = int(lengths[rows].max())
        part = {name: value[rows] for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        start_afresh(model, width)
        yield rows, {**inputs, **part, **{name: part[name][:, :width] for name in TOKEN_INPUTS & part.keys()}}


def output_width(inputs: Batch) -> int:
    return inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"].shape[1]


def in_passes(model: Any, inputs: Batch) -> Any:
    """`model(**inputs)`, without its cache and its attention weights."""
    rows, outputs = zip(*((rows, model(**part)) for rows, part in passes(model, inputs)), strict=True)
    order, width = torch.cat(rows).argsort(), output_width(inputs)

    def joined(name: str, parts: list[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(joined(name, list(layer)) for layer in zip(*parts, strict=True))
        if parts[0].dim() == 3 or name in ("start_logits", "end_logits"):
            parts = [functional.pad(each.movedim(1, -1), (0, width - each.shape[1])) for each in parts]
            return torch.cat(parts).movedim(-1, 1)[order]
        return torch.cat(parts)[order]

    kept = ("logits", "start_logits", "end_logits", "last_hidden_state", "pooler_output", "hidden_states")
    names = [name for name in outputs[0] if name in kept]
    return type(outputs[0])(**{name: joined(name, [each[name] for each in outputs]) for name in names})


def pooled_logits(model: Any, inputs: Batch, run: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
    """`run` of a sequence classifier, whose head finds the token to read without looking at the mask."""
    ids, lengths, config = inputs["input_ids"], _lengths(inputs), model.config.get_text_config()
    if (pad := getattr(config, "pad_token_id", None)) is not None:
        # A decoder reads the last token that is not its config's pad token, which may not be the tokenizer's.
        past_end = torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None]
        inputs = {**inputs, "input_ids": (ids := ids.masked_fill(past_end, pad))}
    summary = getattr(getattr(model, "sequence_summary", None), "summary_type", "first")
    if summary != "first":
        keys = lengths
    elif model.config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
        # BART and T5 read the last end token, and refuse a batch whose rows differ in how many they have.
        keys = (ids == end).sum(1) + (lengths * ids.shape[1] if needs_passes(model, inputs) else 0)
    elif needs_passes(model, inputs):
        keys = None
    else:
        return run(inputs)
    rows, logits = zip(*((rows, run(part)) for rows, part in passes(model, inputs, keys)), strict=True)
    return torch.cat(logits)[torch.cat(rows).argsort()]


def _model_type(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "model_type", None)


def _lengths(inputs: Batch) -> torch.Tensor:
    """Up to each row's last token that is not masked."""
    return inputs["attention_mask"].cumsum(1).argmax(1) + 1
