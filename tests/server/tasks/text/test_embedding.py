import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from torch.nn import functional

from sparkloom.tasks.embedding import Embedding
from sparkloom_protos.errors import PlanError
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


def with_modules(tmp_path, kinds, files):
    folder = shutil.copytree(encoder(), tmp_path / "model")
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    for name, content in {"modules.json": modules, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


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


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_sentence_transformers_files_are_honoured_and_saved(tmp_path, pooling):
    files = {
        "Pooling/config.json": pooling,
        "Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 5},
        "config_sentence_transformers.json": {"prompts": {"query": "yes "}, "default_prompt_name": "query"},
    }
    folder = with_modules(tmp_path, ["Transformer", "Pooling", "Dense", "Normalize"], files)
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(32, 4)})
    safetensors.torch.save_file(dense.state_dict(), folder / "Dense/model.safetensors")
    task, model = loaded = as_pretrained(Embedding(), folder)
    first = states_alone(loaded, "yes the cat sat on", truncation=True, max_length=5)[:1]
    expected = functional.normalize(dense["linear"](first).tanh())
    torch.testing.assert_close(vectors(loaded, ["the cat sat on"]), expected)

    task.save_model(model, tmp_path / "saved")
    task.save_processor(tmp_path / "saved")
    torch.testing.assert_close(
        vectors(as_pretrained(Embedding(), tmp_path / "saved"), ["the cat sat"]), expected
    )
    assert vectors(as_pretrained(Embedding(normalize=False), folder), ["the cat"]).norm() != pytest.approx(1)


def test_a_module_that_is_not_supported_is_refused(tmp_path):
    with pytest.raises(PlanError, match="has a LSTM module"):
        as_pretrained(Embedding(), with_modules(tmp_path, ["Transformer", "LSTM"], {}))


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
    assert len(json.loads(json.dumps(task.trim_tally(tally)))["pairs"]) == 4


def test_it_learns_to_find_each_match():
    task = for_training(Embedding(), encoder(), PAIRS)
    model = task.load_model(for_training=True)
    assert evaluate(task, model, PAIRS)["accuracy"] < 0.5
    fit(task, model, PAIRS, steps=30, lr=3e-3)
    assert evaluate(task, model, PAIRS)["accuracy"] == 1


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_are_those_of_sentence_transformers(tmp_path, include_prompt):
    pooling = {
        "word_embedding_dimension": 32,
        "pooling_mode_mean_tokens": True,
        "include_prompt": include_prompt,
    }
    prompts = {"prompts": {"query": "ada likes ", "passage": "bob "}, "default_prompt_name": "passage"}
    files = {"Pooling/config.json": pooling, "config_sentence_transformers.json": prompts}
    folder = with_modules(tmp_path, ["Transformer", "Pooling"], files)
    modules = json.loads((folder / "modules.json").read_text())
    modules = [{**modules[0], "path": "", "name": "0"}, {**modules[1], "name": "1"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    loaded, theirs, texts = as_pretrained(Embedding(), folder), SentenceTransformer(str(folder)), sentences(5)
    for options, same in [
        ({}, {}),
        ({"prompt": "query"}, {"prompt_name": "query"}),
        ({"prompt": "the dog "}, {"prompt": "the dog "}),
        ({"prompt": ""}, {"prompt": ""}),
    ]:
        found = torch.tensor(predict(*loaded, pa.table({"text": texts}), **options))
        torch.testing.assert_close(
            found, theirs.encode(texts, convert_to_tensor=True, **same), atol=1e-4, rtol=0
        )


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
