"""What every architecture owes each task that it supports, with plain transformers as the reference.

A model is trained for a step and saved. Its answers for one batch of unlike rows must then be those that
transformers gives for each row alone, from the saved folder.
"""

from functools import cache

import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.by_hand import encode, fit, for_training, predict
from tests.server.tasks.text.text_models import WORDS, of_any_kind

ENCODERS = (
    *("bert", "distilbert", "roberta", "xlm-roberta-xl", "data2vec-text", "mpnet", "albert", "electra"),
    *("deberta-v2", "modernbert", "convbert", "fnet", "mobilebert"),
)
DECODERS = ("gpt2", "llama", "qwen3", "gemma3", "opt", "bloom", "mpt", "mixtral", "rwkv", "xlnet")
ENCODER_DECODERS = ("t5", "bart", "mbart", "marian", "m2m_100")

LONG = " ".join(WORDS * 6)
TEXTS = [
    "cat",
    "the dog ran in the park",
    "ada <pad> bob",
    "a </s> b </s>",
    "<s> yes <pad>",
    "no <unk>",
    LONG,
]


def alone(tokenizer, text, limit):
    return tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")


def classifies(task, model, plain, tokenizer):
    expected = torch.cat([plain(**alone(tokenizer, text, task.max_length)).logits for text in TEXTS])
    answers = predict(task, model, pa.table({"text": TEXTS}), logits=True, batch_size=len(TEXTS))
    assert [answer["logits"] for answer in answers] == near(expected.tolist())


def embeds(task, model, plain, tokenizer):
    states = [plain(**alone(tokenizer, text, task.max_length)).last_hidden_state for text in TEXTS]
    answers = predict(task, model, pa.table({"text": TEXTS}), batch_size=len(TEXTS))
    assert answers == near([each[0].mean(0).tolist() for each in states])


def tags(task, model, plain, tokenizer):
    *answers, long = predict(task, model, pa.table({"text": TEXTS}), batch_size=len(TEXTS))
    assert len(long["tags"]) == len(LONG.split())
    for text, answer in zip(TEXTS, answers, strict=False):
        inputs = tokenizer(text.split(), is_split_into_words=True, return_tensors="pt")
        firsts = [inputs.word_to_tokens(word).start for word in range(len(text.split()))]
        scores, best = plain(**inputs).logits[0, firsts].softmax(-1).max(-1)
        assert answer["tags"] == [plain.config.id2label[tag] for tag in best.tolist()]
        # Each word is an entity, so its score shows.
        assert [entity["score"] for entity in answer["entities"]] == near(scores.tolist())


def fills(task, model, plain, tokenizer):
    texts = [f"<mask> {text}" for text in TEXTS]
    *answers, long = predict(task, model, pa.table({"text": texts}), token_ids=True, batch_size=len(texts))
    assert len(long["masks"]) == 1
    for text, answer in zip(texts, answers, strict=False):
        score, token = plain(**tokenizer(text, return_tensors="pt")).logits[0, 1].softmax(-1).max(-1)
        assert [(mask["token_id"], mask["score"]) for mask in answer["masks"]] == [
            (token, near(score.item()))
        ]


def generates(task, model, plain, tokenizer):
    options, causal = {"max_new_tokens": 3}, not plain.config.is_encoder_decoder
    answers = predict(task, model, pa.table({"text": TEXTS}), token_ids=True, **options)
    for text, answer in zip(TEXTS, answers, strict=True):
        if causal:
            # A prompt has one start token and no end token, and a long one keeps that start and its end.
            start, *rest = tokenizer(text.removeprefix("<s>"))["input_ids"][:-1]
            ids = torch.tensor([[start, *rest[-(task.positions - 4) :]]])
        else:
            ids = alone(tokenizer, text, task.max_length)["input_ids"]
        whole = plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        assert answer["token_ids"] == whole[0, ids.shape[1] if causal else 1 :].tolist()


WORD_TAGS = [[("B-a", "B-b")[len(word) % 2] for word in text.split()] for text in TEXTS]
# By transformers' name for the models of a task: its options, what it trains on beside TEXTS, and its check.
TASKS = {
    "SEQUENCE_CLASSIFICATION": (sl.TextClassification(), {"label": list("abababa")}, classifies),
    "TOKEN_CLASSIFICATION": (sl.TokenClassification(), {"label": WORD_TAGS}, tags),
    "MASKED_LM": (sl.MaskedLM(), {}, fills),
    "CAUSAL_LM": (sl.CausalLM(), {}, generates),
    "SEQ_TO_SEQ_CAUSAL_LM": (sl.Seq2Seq(), {"label": TEXTS[::-1]}, generates),
    "EMBEDDING": (sl.Embedding(), {"text_pair": TEXTS[::-1]}, embeds),
}


@cache
def supports(model_type, task):
    if task == "EMBEDDING":
        return model_type not in ENCODER_DECODERS or model_type == "t5"
    if task == "CAUSAL_LM" and (model_type not in DECODERS or model_type == "xlnet"):
        return False  # These have such a class too, for use inside another model or with masks of its own.
    return model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


@pytest.fixture
def unset_memory_is_nan():
    """So that a new weight that nothing initializes fails every time."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("unset_memory_is_nan")
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        (each, name)
        for each in ENCODERS + DECODERS + ENCODER_DECODERS
        for name in TASKS
        if supports(each, name)
    ],
)
def test_a_batch_gives_what_transformers_gives_each_row_of_the_download(model_type, name, tmp_path):
    options, columns, check = TASKS[name]
    rows = pa.table({"text": TEXTS, **columns})
    task = for_training(options, of_any_kind(model_type), rows)
    model = task.load_model(for_training=True)
    counts = encode(task, rows).counts
    assert counts.get("truncated_rows") or counts["windowed_rows"]
    fit(task, model, rows, steps=1)
    task.save_model(model, tmp_path)
    task.save_processor(tmp_path)
    alone = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert (alone.truncation, alone.padding) == (None, None)

    loader = "AutoModelForTextEncoding" if (model_type, name) == ("t5", "EMBEDDING") else task.auto_class
    plain = getattr(transformers, loader).from_pretrained(tmp_path)
    with torch.inference_mode():
        check(task, model, plain, transformers.AutoTokenizer.from_pretrained(tmp_path))
