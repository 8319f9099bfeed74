"""A tiny chat model, asked by hand, with a record of what it reads."""

from contextlib import contextmanager

import pyarrow as pa
import torch

import sparkloom as sl
from tests.server.tasks.by_hand import as_pretrained, predict
from tests.server.tasks.text.chats.templates import PLAIN, with_turn_tokens
from tests.server.tasks.text.text_models import causal

CONTEXT = 256


def chat_tokenizer():
    tokenizer = with_turn_tokens()
    tokenizer.chat_template = PLAIN
    return tokenizer


def chat_folder(model_type="llama", **settings):
    if model_type not in ("bloom", "mamba"):
        settings[
            "n_positions" if model_type in ("gpt2", "gpt_bigcode", "gptj") else "max_position_embeddings"
        ] = CONTEXT
    return causal(model_type, chat_tokenizer, **settings)


def chat_model(model_type="llama", **settings):
    return as_pretrained(sl.CausalLM(), chat_folder(model_type, **settings))


def ask(loaded, texts, **options):
    return predict(*loaded, pa.table(texts if isinstance(texts, dict) else {"text": texts}), **options)


@contextmanager
def tokens_read(model):
    read = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.extend(ids[0].flatten().tolist())
    ):
        yield read


def prompt_for(loaded, cells, **options):
    """The tokens that the model is given for one row."""
    ask(loaded, cells, **options)
    with tokens_read(loaded[1]) as read:
        (answer,) = ask(loaded, cells, token_ids=True, **options)
    return read[: len(read) - len(answer["token_ids"]) + 1]


@torch.no_grad()
def log_probability(model, prompt, answer):
    """Plain torch."""
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([answer])).logits[0]
    else:
        logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(answer)), answer].sum()
