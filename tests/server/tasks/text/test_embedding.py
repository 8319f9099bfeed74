import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import stats
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from torch.nn import functional

from sparkloom import Embedding
from sparkloom_server.evaluation import retrieval
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from tests.server.tasks.by_hand import (
    as_pretrained,
    encode,
    evaluate,
    fit,
    for_training,
    loss_of,
    predict,
    weight_of,
)
from tests.server.tasks.text.text_models import WORDS, encoder, encoder_decoder, masked, sentences

TEXTS = pa.table({"text": [*sentences(9), ""]})
PAIRS = pa.table({"text": WORDS[:9], "text_pair": [f"the {word}" for word in WORDS[9:]]})


def vectors(loaded, texts):
    return torch.tensor(predict(*loaded, pa.table({"text": texts})))


def states_alone(loaded, text, **options):
    task, model = loaded
    return model(**task.tokenizer(text, return_tensors="pt", **options)).last_hidden_state[0].detach()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, lambda x: x.mean(0)),
        ("cls", lambda x: x[0]),
        ("lasttoken", lambda x: x[-1]),
        ("max", lambda x: x.amax(0)),
        ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
        ("weightedmean", lambda x: torch.tensor(np.average(x, 0, range(1, len(x) + 1))).float()),
    ],
)
def test_pooling_ignores_padding(pooling, expected):
    loaded, texts = as_pretrained(Embedding(pooling=pooling), encoder()), TEXTS["text"].to_pylist()
    alone = torch.stack([expected(states_alone(loaded, text)) for text in texts])
    torch.testing.assert_close(vectors(loaded, texts), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("folder", [masked, encoder_decoder])
def test_a_model_made_for_another_task_gives_its_encoders_vectors(folder):
    loaded = as_pretrained(Embedding(), folder())
    torch.testing.assert_close(vectors(loaded, ["the cat"])[0], states_alone(loaded, "the cat").mean(0))


@pytest.mark.parametrize("negative", [None, "wrong"])
def test_the_loss_ranks_each_match_among_the_batch(negative):
    rows = PAIRS.append_column("wrong", pa.array([f"no {word}" for word in WORDS[:9]]))
    task, model = loaded = as_pretrained(Embedding(negative=negative, scale=5, normalize=True), encoder())
    candidates = rows["text_pair"].to_pylist() + (rows["wrong"].to_pylist() if negative else [])
    scores = 5 * vectors(loaded, rows["text"]) @ vectors(loaded, candidates).T
    expected = functional.cross_entropy(scores, torch.arange(9))
    batch = task.collate(encode(task, rows).examples, training=True)
    torch.testing.assert_close(loss_of(task, model, batch) / weight_of(task, batch), expected)
    ranks = (scores >= scores.diagonal()[:, None]).sum(1).numpy()
    assert evaluate(task, model, rows, batch_size=2) == pytest.approx(
        {"loss": expected.item(), "accuracy": (ranks == 1).mean(), "mrr": (1 / ranks).mean()}, 1e-4
    )


@pytest.mark.parametrize("columns", [("text", "text_pair"), ("text_pair", "text")])
def test_rows_that_share_a_text_are_not_each_others_negatives(columns):
    rows = pa.table(dict(zip(columns, (["cat", "dog"], ["yes", "yes"]), strict=True)))
    task, model = as_pretrained(Embedding(), encoder())
    assert loss_of(task, model, task.collate(encode(task, rows).examples, training=True)) == 0
    assert evaluate(task, model, rows) == {"accuracy": 1, "mrr": 1, "loss": 0}


def test_evaluation_keeps_the_same_few_pairs_in_any_order(monkeypatch):
    monkeypatch.setattr(retrieval, "RANKED_PAIRS", 4)
    task, model = as_pretrained(Embedding(), encoder())
    assert evaluate(task, model, PAIRS[::-1], batch_size=2) == pytest.approx(
        evaluate(task, model, PAIRS), 1e-4
    )
    with torch.no_grad():
        tally = task.tally(TorchEngine(model), task.collate(encode(task, PAIRS).examples, training=False))
    assert len(json.loads(json.dumps(task.scorer.trim(tally)))["pairs"]) == 4


def test_it_learns_to_find_each_match():
    task = for_training(Embedding(), encoder(), PAIRS)
    model = task.load_model(for_training=True)
    assert evaluate(task, model, PAIRS)["accuracy"] < 0.5
    fit(task, model, PAIRS, steps=30, lr=3e-3)
    assert evaluate(task, model, PAIRS)["accuracy"] == 1


def test_scored_pairs_have_the_cosent_loss_and_spearmans_correlation():
    rows = PAIRS.append_column("alike", pa.array([0.0, 5, 2, 2, 1, 4, 3, 0.5, 2]))
    task = for_training(Embedding(score="alike"), encoder(), rows)
    model, scores = task.load_model(for_training=True), torch.tensor(rows["alike"].to_pylist())
    first, second = (vectors((task, model), rows[role]) for role in ("text", "text_pair"))
    batch = task.collate(encode(task, rows).examples, training=True)
    expected = CoSENTLoss(None).compute_loss_from_embeddings([first, second], scores)
    assert (loss_of(task, model, batch) / weight_of(task, batch)).item() == pytest.approx(
        expected.item(), abs=1e-3
    )
    spearman = stats.spearmanr(functional.cosine_similarity(first, second), scores).statistic
    assert evaluate(task, model, rows)["spearman"] == pytest.approx(spearman)
