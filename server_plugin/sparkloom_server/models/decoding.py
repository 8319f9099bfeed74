"""What generation takes. The caller's options override the model's generation config.

Each entry of that config is followed, is refused, or changes no token.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions

# As in transformers' pipelines. The 20 of `generate` would cut most answers short.
DEFAULT_NEW_TOKENS = 256

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
# Only a generation config has these.
_CUTOFFS = ("top_h", "epsilon_cutoff", "eta_cutoff")
_BEAM_OPTIONS = ("length_penalty", "early_stopping")
# What a schema takes the place of, since these could leave it no way to go on, or end it early.
SHAPING = frozenset(
    {
        *("max_length", "min_length", "min_new_tokens", "exponential_decay_length_penalty", "stop_strings"),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "begin_suppress_tokens"),
        *("forced_bos_token_id", "forced_eos_token_id", "num_beams", *_BEAM_OPTIONS),
    }
)
# Ways to guess tokens ahead, or to fill and keep the cache. The tokens are the same without them.
SHORTCUTS = frozenset(
    {
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "use_mtp"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "speculation_type"),
        *("cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
        *("continuous_batching_config", "low_memory", "prefill_chunk_size"),
    }
)
_HARMLESS = SHORTCUTS | {
    *("_from_model_config", "_commit_hash", "transformers_version", "bos_token_id", "pad_token_id"),
    *("decoder_start_token_id", "use_cache", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    # They act only in the searches that `require_honoured` refuses.
    *("penalty_alpha", "dola_layers", "num_beam_groups", "diversity_penalty"),
}
# The values with which a setting does nothing.
_OFF = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "remove_invalid_values", "renormalize_logits"), 0),
    **dict.fromkeys(("token_healing", "is_assistant"), False),
}


def for_causal_model(of_model: Mapping[str, Any]) -> dict[str, Any]:
    """A generation config without max_length, which counts the prompt and would leave a long one no room."""
    return {name: value for name, value in of_model.items() if name != "max_length"}


@dataclass
class DecodingSettings:
    """Names and defaults are those of transformers' `generate`."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    max_length: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    top_h: float | None = None
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    stop_strings: list[str] = field(default_factory=list)
    eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    num_return_sequences: int = 1
    # What else the model's generation config asks for. Only transformers' own loop knows these.
    others: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def resolve(cls, options: InferenceOptions, of_model: Mapping[str, Any]) -> DecodingSettings:
        given = {described.name: value for described, value in options.ListFields()}
        of_model = {name: value for name, value in of_model.items() if value is not None}
        # The output's fields must not depend on the model.
        of_model.pop("num_return_sequences", None)
        if "schema" in given:
            of_model = {name: value for name, value in of_model.items() if name not in SHAPING}
        require_honoured({**of_model, **given})
        of_model = in_effect(of_model)
        if "max_length" in given:
            of_model.pop("max_new_tokens", None)
        if "min_length" in given:
            of_model.pop("min_new_tokens", None)
        values = {name: value for name, value in {**of_model, **given}.items() if name in _NAMES}
        if "min_new_tokens" in values:
            values.pop("min_length", None)
        for name in values.keys() & {"stop_strings", "eos_token_id", "suppress_tokens"}:
            values[name] = [values[name]] if isinstance(values[name], int | str) else list(values[name])
        others = {name: of_model[name] for name in of_model.keys() - _NAMES}
        settings = cls(**values, others=others)
        settings._check(given)
        return settings

    def _check(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name in _SAMPLING_OPTIONS and not self.do_sample and "do_sample" not in given:
                raise PlanError(f"{name} has no effect on greedy decoding. Pass do_sample=True to sample.")
            if name in _BEAM_OPTIONS and self.num_beams == 1 and "num_beams" not in given:
                raise PlanError(f"{name} has an effect only on beam search. Pass num_beams too.")
        if self.num_return_sequences > self.num_beams and (self.num_beams > 1 or not self.do_sample):
            raise PlanError(
                f"num_return_sequences={self.num_return_sequences} needs at least as many num_beams, "
                "or do_sample=True without beams."
            )
        if "max_new_tokens" in given and "max_length" in given:
            raise PlanError("Pass max_new_tokens or max_length, not both.")
        if "max_new_tokens" in given and given.get("min_new_tokens", 0) > given["max_new_tokens"]:
            raise PlanError("min_new_tokens must not be above max_new_tokens.")

    def new_tokens(self, start_length: int) -> int:
        """The most tokens that may follow those that the decoder starts with."""
        if self.max_new_tokens:
            return self.max_new_tokens
        if self.max_length:
            return max(1, self.max_length - start_length)
        return max(DEFAULT_NEW_TOKENS, self.min_new_tokens)

    def for_generate(self) -> dict[str, Any]:
        """As arguments of `model.generate`, but for sampling, stop strings and the length."""
        names = (
            *("min_length", "num_beams", "repetition_penalty", "no_repeat_ngram_size"),
            *("forced_bos_token_id", "forced_eos_token_id"),
            *(_BEAM_OPTIONS if self.num_beams > 1 else ()),
        )
        unset_if_empty = ("min_new_tokens", "eos_token_id", "suppress_tokens")
        arguments = {name: getattr(self, name) or None for name in unset_if_empty}
        if self.min_new_tokens:
            names = names[1:]
        return {**arguments, **{name: getattr(self, name) for name in names}}

    def for_sampling(self) -> dict[str, Any]:
        return {"do_sample": True, **{name: getattr(self, name) for name in _SAMPLING_OPTIONS + _CUTOFFS}}


def in_effect(of_model: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in of_model.items()
        if name not in _HARMLESS and value not in (None, [], _OFF.get(name))
    }


def require_honoured(config: Mapping[str, Any]) -> None:
    """`config` has the caller's options too. transformers runs these searches only as code from the hub."""
    beams, samples = (config.get("num_beams") or 1) > 1, config.get("do_sample")
    contrastive = config.get("penalty_alpha") and config.get("top_k", 50) > 1 and not (beams or samples)
    guesses = config.get("use_mtp") or config.get("assistant_early_exit")
    asked = {
        "penalty_alpha": contrastive and "Pass do_sample=True or num_beams",
        "dola_layers": config.get("dola_layers") and not beams and "Pass num_beams",
        "num_beam_groups": (config.get("num_beam_groups") or 1) > 1 and beams and "Pass num_beams=1",
        "temperature": samples and config.get("temperature", 1) <= 0 and "Pass do_sample=False",
        "cache_implementation": config.get("cache_implementation") == "quantized",
        "assistant_ensemble_weight": guesses and config.get("assistant_ensemble_weight"),
        "watermarking_config": config.get("watermarking_config") and "schema" in config and "Pass no schema",
        **{
            name: config.get(name)
            for name in ("force_words_ids", "constraints", "token_healing", "is_assistant")
        },
    }
    for name, way_out in asked.items():
        if way_out:
            remove = f"{way_out}, or remove" if isinstance(way_out, str) else "Remove"
            raise PlanError(
                f"The model's generation config has {name}={config[name]!r:.80}, which cannot be honoured. "
                f"{remove} it from generation_config.json."
            )


_NAMES = {described.name for described in fields(DecodingSettings)} - {"others"}

_FOR_ANY_ANSWER = frozenset({"batch_size", "seed", "token_ids"})
DECODING_OPTIONS = _FOR_ANY_ANSWER | (_NAMES - {"forced_eos_token_id", *_CUTOFFS})
# Those that go with a schema.
GUIDED_OPTIONS = _FOR_ANY_ANSWER.union(
    _SAMPLING_OPTIONS, ("schema", "max_new_tokens", "num_return_sequences", "repetition_penalty", "do_sample")
)


@dataclass(frozen=True)
class Prompts:
    # Each leaves room for an answer.
    ids: list[list[int]]
    # Whether the new text goes on from the prompt's, and so may begin with a space.
    continued: bool = True
    # llguidance's grammar of the answers, if they are not free.
    grammar: str = ""
    # What no number in such an answer may pass.
    largest: float = math.inf
