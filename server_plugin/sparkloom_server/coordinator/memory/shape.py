"""A model's size, from its config and the sizes of its files. The model is not built."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_server.coordinator.catalog.outline import Outline

_WEIGHT_FILES = ("model", "pytorch_model")
# A config may leave out what its class has by default.
_USUAL_VISION = {"hidden_size": 768, "num_hidden_layers": 12}
# How model types begin, where a config does not tell of their layers' norms.
_NORMED_HEADS = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3", "exaone4", "lfm2")
_NORMED_OUTPUTS = ("gemma2", "gemma3", "gemma4", "glm4")
# transformers spells these out in several operations, and each keeps its input.
_SPELLED_OUT = ("gelu_new", "gelu_fast", "quick_gelu")
_ACTIVATIONS = ("hidden_act", "activation_function", "dense_act_fn")


@dataclass(frozen=True)
class Shape:
    """Its sides are 0 for a model that is no transformer."""

    weights: int = 0
    stored_in_16_bits: bool = False
    width: int = 0
    layers: int = 0
    heads: int = 0
    # The values that a layer's feed-forward part computes for a token, in all its first matrices.
    inner: int = 0
    # Those of them that pass through an activation function of several operations.
    spelled_out: int = 0
    # The values of a token's queries, and those that pass through a layer's RMS norms.
    queries: int = 0
    normed: int = 0
    vocabulary: int = 0
    # Whether the head is the table of embeddings.
    tied: bool = True
    positions: int = 0
    # The tokens of an image.
    patches: int = 0
    attention_dropout: bool = False
    # Of a vision-language model: its image encoder, and how many of that one's patches make a token.
    vision: Shape | None = None
    patches_a_token: int = 1

    @property
    def table(self) -> int:
        return self.vocabulary * self.width

    @property
    def outside_layers(self) -> int:
        return min(self.weights, self.table * (1 if self.tied else 2))


def shape_of(outline: Outline, options: ModelOptions) -> Shape:
    config: dict[str, Any] = {}
    # Loading the model will say what is wrong with them.
    with suppress(ValueError, TypeError):
        config = {**json.loads(outline.config), **json.loads(options.config_overrides or "{}")}
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    shape = _with_vision(_from_config(config), config)
    stored = sum(
        size
        for name, size in outline.sizes.items()
        if name.startswith(_WEIGHT_FILES) and name.endswith((".safetensors", ".bin"))
    )
    if options.from_scratch:
        return replace(shape, stored_in_16_bits=False)
    if not stored:
        return shape
    # Files tell the size better than any formula. If the config names no type, the formula tells that.
    named = config.get("dtype") or config.get("torch_dtype")
    narrow = shape.stored_in_16_bits if named or not shape.weights else 1.5 < stored / shape.weights < 3
    return replace(shape, weights=stored // (2 if narrow else 4), stored_in_16_bits=narrow)


def _with_vision(shape: Shape, config: Mapping[str, Any]) -> Shape:
    if not isinstance(own := config.get("vision_config"), dict):
        return shape
    # Qwen2-VL's hidden_size is that of its output.
    renamed = {
        name: own[its]
        for name, its in (("hidden_size", "embed_dim"), ("num_hidden_layers", "depth"))
        if its in own
    }
    vision = _from_config(_USUAL_VISION | own | renamed)
    merged = (config.get("scale_factor"), own.get("spatial_merge_size"), config.get("spatial_merge_size"))
    side = next((each for each in merged if isinstance(each, int)), 1)
    pooled = (
        vision.patches // tokens
        if isinstance(tokens := config.get("mm_tokens_per_image"), int) and tokens
        else 0
    )
    return replace(shape, vision=vision, patches_a_token=max(1, pooled or side**2))


def _from_config(config: Mapping[str, Any]) -> Shape:
    def number(*names: str) -> int:
        values = (config.get(name) for name in names)
        return next((min(each, 1 << 24) for each in values if isinstance(each, int) and each > 0), 0)

    narrow = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    width = number("hidden_size", "d_model", "n_embd", "dim")
    layers = number("encoder_layers", "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if config.get("is_encoder_decoder"):
        layers += number("decoder_layers", "num_decoder_layers") or layers
    if not (width and layers):
        return Shape(stored_in_16_bits=narrow)
    heads = number("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads") or 1
    head_width = number("head_dim", "d_kv") or width // heads
    queries, keys = head_width * heads, head_width * (number("num_key_value_heads") or heads)
    side = (
        number("moe_intermediate_size", "intermediate_size", "d_ff", "n_inner", "encoder_ffn_dim")
        or 4 * width
    )
    kind = str(config.get("model_type"))
    gated = "rms_norm_eps" in config or bool(config.get("is_gated_act")) or kind.startswith("modernbert")
    used = side * (number("num_experts_per_tok") or 1)
    normed = width * (4 if kind.startswith(_NORMED_OUTPUTS) else 2)
    if kind.startswith(_NORMED_HEADS) or config.get("use_qk_norm"):
        normed += queries + keys
    feed_forward = (2 + gated) * width * side * (number("num_local_experts", "num_experts") or 1)
    patch = number("patch_size")
    shape = Shape(
        stored_in_16_bits=narrow,
        width=width,
        layers=layers,
        heads=heads,
        inner=(1 + gated) * used,
        spelled_out=used * any(config.get(name) in _SPELLED_OUT for name in _ACTIVATIONS),
        queries=queries,
        normed=normed * ("rms_norm_eps" in config),
        vocabulary=number("vocab_size"),
        tied=config.get("tie_word_embeddings") is not False,
        positions=number("max_position_embeddings", "n_positions"),
        patches=(number("image_size") // patch) ** 2 if patch else 0,
        attention_dropout=any(
            map(
                config.get,
                ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop", "dropout_rate"),
            )
        ),
    )
    # ALBERT's layers share their weights.
    distinct = number("num_hidden_groups") or layers
    attention = 2 * width * (queries + keys)
    return replace(shape, weights=distinct * (attention + feed_forward) + shape.table * (2 - shape.tied))
