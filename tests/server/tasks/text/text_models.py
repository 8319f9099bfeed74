"""Tiny text models with random weights, and a tokenizer of each family, made without the network."""

import shutil
import string
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "the cat dog sat ran on in mat park ada bob paris rome lives likes and yes no".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
POSITIONS = 64
# For a model that is exported to ONNX, which takes seconds for each layer.
ONE_LAYER = {"num_hidden_layers": 1}

# Large weights, or every prompt would get the same answer.
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
_SIZES |= {"max_position_embeddings": POSITIONS, "intermediate_size": 64, "ffn_dim": 64, "head_dim": 16}
_SIZES |= {"num_key_value_heads": 1, "word_embed_proj_dim": 32, "rotary_dim": 8, "sliding_window": None}
_SIZES |= {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "decoder_layers": 2, "init_std": 0.2}
_SIZES |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "hidden_dim": 64}

_scratch = tempfile.TemporaryDirectory(prefix="text-models-")


def word_pieces():
    letters = string.ascii_lowercase + ".,"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _bytes_and(*special):
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}


def gpt_bytes():
    """As GPT-2's: one special token, and none for padding."""
    return transformers.GPT2Tokenizer(**_bytes_and("<|endoftext|>"), chat_template=CHAT_TEMPLATE)


def roberta_bytes():
    return transformers.RobertaTokenizer(**_bytes_and("<s>", "<pad>", "</s>", "<unk>", "<mask>"))


def sentence_pieces():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *string.ascii_lowercase, *".,:"]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def whole_words():
    """Of no model's own class, so that any architecture opens it."""
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = [*special.values(), "<mask>", *WORDS, "a", "b"]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.TokenizersBackend(
        tokenizer_object=backend, mask_token="<mask>", model_max_length=POSITIONS + 8, **special
    )


def tiny_config(model_type, tokenizer, **settings):
    config_type = transformers.CONFIG_MAPPING[model_type]
    if model_type == "gemma3":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        return config_type(
            text_config=tiny_config("gemma3_text", tokenizer, sliding_window=16, **settings),
            vision_config={**sizes, "image_size": 8, "patch_size": 4},
            mm_tokens_per_image=1,
        )
    usual = config_type().to_dict()
    values = {config_type.attribute_map.get(name, name): size for name, size in _SIZES.items()}
    values |= {name: 0.0 for name in usual if "drop" in name}
    values = {name: value for name, value in values.items() if name in usual}
    values |= {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    if usual.get("is_encoder_decoder"):
        values |= {"decoder_start_token_id": tokenizer.pad_token_id, "decoder_vocab_size": len(tokenizer)}
    if tags := settings.pop("tags", None):
        values["id2label"] = dict(enumerate(tags))
    return config_type(**{**values, "vocab_size": len(tokenizer), **settings})


@cache
def tiny(model_type, auto_class, make_tokenizer, **settings):
    """The folder of a model without dropout."""
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    config = tiny_config(model_type, tokenizer, **settings)
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@cache
def in_16_bits(folder, dtype=torch.bfloat16):
    """A copy of a model's folder, with its weights rounded."""
    copy = Path(shutil.copytree(folder, tempfile.mkdtemp(dir=_scratch.name), dirs_exist_ok=True))
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    getattr(transformers, name).from_pretrained(folder, dtype=dtype).save_pretrained(copy)
    return copy


def causal(model_type="gpt2", make_tokenizer=gpt_bytes, **settings):
    return tiny(model_type, "AutoModelForCausalLM", make_tokenizer, **settings)


def encoder_decoder(model_type="t5", **settings):
    make_tokenizer = sentence_pieces if model_type.endswith("t5") else roberta_bytes
    return tiny(model_type, "AutoModelForSeq2SeqLM", make_tokenizer, **settings)


def masked(model_type="bert", **settings):
    make_tokenizer = roberta_bytes if model_type == "roberta" else word_pieces
    return tiny(model_type, "AutoModelForMaskedLM", make_tokenizer, **settings)


TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def tagger(model_type="bert", **settings):
    make_tokenizer = roberta_bytes if model_type == "roberta" else word_pieces
    return tiny(model_type, "AutoModelForTokenClassification", make_tokenizer, tags=TAGS, **settings)


def encoder(**settings):
    return tiny("bert", "AutoModel", word_pieces, **settings)


_MORE_SIZES = {
    "albert": {"embedding_size": 16},
    "convbert": {"embedding_size": 32},
    "deberta-v2": {"pooler_hidden_size": 32},
    "mixtral": {"num_local_experts": 2},
    "mobilebert": {"embedding_size": 8, "intra_bottleneck_size": 16, "num_feedforward_networks": 1},
    "mpt": {"max_seq_len": POSITIONS},
    "xlnet": {"d_head": 16, "d_inner": 64},
}


def of_any_kind(model_type, auto_class="AutoModel", **settings):
    return tiny(model_type, auto_class, whole_words, **{**_MORE_SIZES.get(model_type, {}), **settings})


def sentences(count, *, seed=0, longest=8):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=generator).tolist()
    picks = [torch.randint(len(WORDS), (length,), generator=generator) for length in lengths]
    return [" ".join(WORDS[word] for word in words) for words in picks]
