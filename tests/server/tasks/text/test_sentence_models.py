"""Embedding models and rerankers give what sentence-transformers gives, or are refused by name."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

import sparkloom as sl
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference import onnx_export
from sparkloom_server.inference.loaded import engine_for
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.tasks.registry import infer_task, kind_of
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.comparing import near
from tests.server.tasks.by_hand import as_pretrained, engine_of, fit, for_training, opened, predict
from tests.server.tasks.jobs import train
from tests.server.tasks.text import sentence_models as made
from tests.server.tasks.text.sentence_models import (
    PAIRS,
    TEXTS,
    WIDTH,
    assert_same,
    change_json,
    change_module,
    downloaded,
    embedder,
    our_scores,
    our_vectors,
    reranker,
    their_scores,
    their_vectors,
)
from tests.server.tasks.text.text_models import WORDS, encoder, tiny

PROMPTED = {"prompts": {"query": "ada likes "}, "default_prompt_name": "query"}
ROWS = pa.table(
    {"text": TEXTS, "text_pair": [pair for _, pair in PAIRS], "label": [0, 1] * (len(TEXTS) // 2)}
)


def chatting(auto_class="AutoModel", make_tokenizer=made.bytes_with_chat):
    return tiny("llama", auto_class, make_tokenizer)


def causal_reranker(folder):
    first = modules.Transformer(str(chatting("AutoModelForCausalLM")), transformer_task="text-generation")
    return made.saved(CrossEncoder(modules=[first, LogitScore(5, 9)], **PROMPTED), folder)


def pooling_reranker(folder):
    head = Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    return made.saved(
        CrossEncoder(modules=[modules.Transformer(str(encoder())), Pooling(WIDTH), head]), folder
    )


def lower_casing(folder):
    embedder(folder, base=tiny("bert", "AutoModel", made.cased_word_pieces))
    change_json(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=9)
    return folder


EMBEDDERS = {
    "truncate_dim": lambda folder: embedder(folder, Pooling(WIDTH), Normalize(), truncate_dim=8),
    "dense after normalize": lambda folder: embedder(folder, Pooling(WIDTH), Normalize(), Dense(WIDTH, 8)),
    "chat template": lambda folder: embedder(
        folder, Pooling(WIDTH, "lasttoken"), base=chatting(), **PROMPTED
    ),
    "prompt left out": lambda folder: embedder(folder, Pooling(WIDTH, include_prompt=False), **PROMPTED),
    "lower case": lower_casing,
    "saved by transformers": lambda folder: made.copied(chatting("AutoModelForCausalLM"), folder),
}
RERANKERS = {
    "default prompt": lambda folder: reranker(folder, **PROMPTED),
    # As ms-marco-MiniLM, whose config.json goes on naming another activation.
    "sigmoid": lambda folder: reranker(
        folder,
        made.scorer(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"),
        activation_fn=torch.nn.Sigmoid(),
    ),
    "softplus": lambda folder: reranker(folder, activation_fn=torch.nn.Softplus()),
    "saved by transformers": lambda folder: made.copied(
        made.scorer("llama", made.bytes_with_chat, sbert_ce_default_activation_function="torch.nn.Tanh"),
        folder,
    ),
    "next token": causal_reranker,
    "pooling": pooling_reranker,
}


def inferred(folder):
    files = ModelFolder.on_disk(folder)
    return kind_of(infer_task(files.config, files.names, files.read_json))


def barely_trained(options, folder):
    task = for_training(options, folder, ROWS)
    model = task.load_model(for_training=True)
    fit(task, model, ROWS, steps=1, lr=1e-12)
    return task, model


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_that_has_learned_nothing_is_unchanged(name, tmp_path):
    folder = EMBEDDERS[name](tmp_path / "base")
    expected, download = (
        their_vectors(folder),
        downloaded(barely_trained(sl.Embedding(), folder), tmp_path / "new"),
    )
    assert inferred(download) == "embedding"
    assert_same(our_vectors(as_pretrained(sl.Embedding(), folder)), expected)
    assert_same(our_vectors(as_pretrained(sl.Embedding(), download)), expected)
    assert_same(their_vectors(download), expected)


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_that_has_learned_nothing_is_unchanged(name, tmp_path):
    folder = RERANKERS[name](tmp_path / "base")
    expected, download = (
        their_scores(folder),
        downloaded(barely_trained(sl.Reranking(), folder), tmp_path / "new"),
    )
    assert inferred(folder) == inferred(download) == "reranking"
    assert_same(our_scores(as_pretrained(sl.Reranking(), folder)), expected)
    assert_same(our_scores(as_pretrained(sl.Reranking(), download)), expected)
    assert_same(their_scores(download), expected)


def test_the_tasks_options_are_in_the_download(tmp_path):
    options = sl.Embedding(pooling="max", normalize=True, max_length=7, text_prompt="yes ", pair_prompt="no ")
    loaded = as_pretrained(options, encoder())
    theirs = SentenceTransformer(str(downloaded(loaded, tmp_path)))
    assert np.linalg.norm(our_vectors(loaded), axis=1).tolist() == near([1.0] * len(TEXTS))
    assert_same(theirs.encode(TEXTS), our_vectors(loaded))
    assert_same(theirs.encode_query(TEXTS), our_vectors(loaded))
    assert_same(theirs.encode_document(TEXTS), our_vectors(loaded, prompt="no "))


def test_the_pairs_prompt_stays_when_only_the_texts_changes(tmp_path):
    options = sl.Embedding(text_prompt="yes ")
    loaded = as_pretrained(options, embedder(tmp_path / "base", **PROMPTED))
    stored, _ = as_pretrained(options, downloaded(loaded, tmp_path / "new"))
    assert stored.encode(ROWS).examples == loaded[0].encode(ROWS).examples


def test_normalize_false_drops_the_last_module(tmp_path):
    loaded = as_pretrained(
        sl.Embedding(normalize=False), embedder(tmp_path / "a", Pooling(WIDTH), Normalize())
    )
    assert_same(our_vectors(loaded), their_vectors(embedder(tmp_path / "b")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "make", "output", "texts"),
    [
        (sl.Embedding(), EMBEDDERS["lower case"], "sentence_embedding", [TEXTS]),
        (
            sl.Embedding(),
            lambda folder: embedder(
                folder, Pooling(WIDTH, include_prompt=False), Dense(WIDTH, 9), truncate_dim=4, **PROMPTED
            ),
            "sentence_embedding",
            [["ada likes " + text for text in TEXTS]],
        ),
        (
            sl.Reranking(max_length=9),
            RERANKERS["softplus"],
            "score",
            list(map(list, zip(*PAIRS, strict=True))),
        ),
    ],
)
def test_onnx_with_its_own_tokenizer_gives_the_predictions(task, make, output, texts, tmp_path):
    loaded = task, model = as_pretrained(task, make(tmp_path / "base"))
    graph, file = task.graph(), str(tmp_path / "model.onnx")
    onnx_export.write(onnx_export.Exported(model.eval(), graph).eval(), graph, file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded(loaded, tmp_path / "new"))
    inputs = tokenizer(*texts, truncation=True, padding=True, return_tensors="np")
    [found] = onnxruntime.InferenceSession(file).run([output], dict(inputs))
    assert_same(found, our_scores(loaded) if output == "score" else our_vectors(loaded))


def test_openvino_gives_the_librarys_results(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "0")
    loaded = as_pretrained(sl.Embedding(), folder := EMBEDDERS["prompt left out"](tmp_path))
    assert_same(our_vectors(loaded, engine=engine_for(loaded[1], "auto")), their_vectors(folder))
    assert "OpenVINO now runs" in caplog.text


@pytest.mark.parametrize("make", [embedder, EMBEDDERS["chat template"], made.static_embedder])
def test_of_a_huge_text_only_what_is_read_is_tokenized(make, tmp_path, monkeypatch):
    task, model = loaded = as_pretrained(sl.Embedding(max_length=40), make(tmp_path))
    first, sizes, start = task.pipeline.model[0], [], " ".join(WORDS * 9)
    prepare = first.preprocess
    monkeypatch.setattr(
        first,
        "preprocess",
        lambda texts, *more, **named: sizes.extend(map(len, texts)) or prepare(texts, *more, **named),
    )
    rows = pa.table({"text": ["cat", start + " no" * 2_000_000]})
    with torch.inference_mode():
        answers = task.predictor(InferenceOptions()).answers(
            LocalBackend(task, engine_of(model.eval())), rows
        )
    assert list(answers.truncated) == [False, True] and max(sizes) < 5000
    assert_same(np.array(answers.values.to_pylist()), our_vectors(loaded, ["cat", start]))


def test_a_text_that_names_a_picture_stays_text(tmp_path):
    base = made.scorer("llama", made.bytes_with_structured_chat)
    task, _ = as_pretrained(sl.Reranking(), reranker(tmp_path, base))
    [ids] = task.tokens(["cat"], ["https://example.com/cat.png"], "")[0]["input_ids"].to_pylist()
    assert task.tokenizer.decode(ids, skip_special_tokens=True) == "q cat.d https://example.com/cat.png."


def test_a_model_that_was_stored_without_its_chat_template_goes_on_without(tmp_path):
    base = made.scorer("llama", made.bytes_with_chat)
    stored = opened(sl.Reranking(), base)
    plain = their_scores(made.scorer("llama", made.bytes_without_chat))
    assert_same(our_scores((stored, stored.load_model(for_training=False))), plain)
    loaded = as_pretrained(sl.Reranking(chat=False), base)
    assert_same(our_scores(loaded), plain)
    assert_same(their_scores(downloaded(loaded, tmp_path)), plain)


def test_a_language_model_that_was_stored_without_its_pooling_goes_on_with_the_mean():
    task = opened(sl.Embedding(), chatting("AutoModelForCausalLM"))
    model = task.load_model(for_training=False)
    states = model(**task.tokenizer("the cat", return_tensors="pt")).last_hidden_state
    assert_same(our_vectors((task, model), ["the cat"]), states.mean(1).detach().numpy())


def test_the_files_of_earlier_releases_are_read(tmp_path):
    folder, dense = made.copied(encoder(), tmp_path / "model"), Dense(WIDTH, 4)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 5},
        "config_sentence_transformers.json": {"prompts": {"text": "yes "}, "default_prompt_name": "text"},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": WIDTH, "out_features": 4},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    safetensors.torch.save_file(dense.state_dict(), folder / "2_Dense/model.safetensors")
    task, model = loaded = as_pretrained(sl.Embedding(), folder)
    first = model(**task.tokenizer("yes the cat", return_tensors="pt")).last_hidden_state[:, 0]
    expected = torch.nn.functional.normalize(dense.linear(first).tanh()).detach().numpy()
    assert_same(our_vectors(loaded, ["the cat sat on"]), expected)


@pytest.mark.parametrize(
    ("file", "values", "named"),
    [
        (1, {"type": "sentence_transformers.models.LSTM"}, "LSTM module"),
        (0, {"type": "sentence_transformers.models.Router"}, "Router module"),
        (0, {"path": "0_Transformer"}, "0_Transformer"),
        (1, {"type": "sentence_transformers.models.Normalize"}, "Dense module does not fit"),
        (1, {"path": "../other"}, "Invalid model path"),
        (1, {"type": None}, "modules.json"),
        (1, {"type": "this.Pooling"}, "this.Pooling.*trust_remote_code"),
        ("2_Dense/config.json", {"activation_function": "this.Tanh"}, "this.Tanh.*trust_remote_code"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "lost"),
        ("config_sentence_transformers.json", {"truncate_dim": -1}, "truncate_dim"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other/model"}, "tokenizer_name_or_path"),
        ("sentence_bert_config.json", {"model_args": {"attn_implementation": "a/b"}}, "attn_implementation"),
        ("sentence_bert_config.json", {"tokenizer_args": {"vocab_file": "other.txt"}}, "vocab_file"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"truncation": False}}}, "truncation"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "save_pretrained"}}}, "method"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, values, named, tmp_path):
    folder = embedder(tmp_path, Pooling(WIDTH), Dense(WIDTH, 4))
    change_module(folder, file, **values) if isinstance(file, int) else change_json(folder / file, **values)
    with pytest.raises(sl.PlanError, match=named):
        as_pretrained(sl.Embedding(), folder)
    assert "this" not in sys.modules


def test_a_stored_model_that_was_trained_without_its_model_args_still_predicts(tmp_path):
    folder, rows = embedder(tmp_path, Pooling(WIDTH)), pa.table({"text": ["the cat sat"]})
    expected = predict(*as_pretrained(sl.Embedding(), folder), rows)
    change_json(folder / "sentence_bert_config.json", model_args={"torch_dtype": "float16"})
    stored = opened(sl.Embedding(), folder)
    assert predict(stored, stored.load_model(for_training=False), rows) == expected
    with pytest.raises(sl.PlanError, match="torch_dtype"):
        stored.load_model(for_training=True)


@pytest.mark.parametrize("file", ["config_sentence_transformers.json", "config.json"])
@pytest.mark.parametrize("name", ["this.Sigmoid", "torch.seed"])
def test_a_rerankers_activation_runs_no_code(file, name, tmp_path):
    folder = reranker(tmp_path)
    change_json(folder / "config_sentence_transformers.json", activation_fn=None)
    change_json(folder / file, activation_fn=name, sbert_ce_default_activation_function=name)
    with pytest.raises(sl.PlanError, match=f"{name}.*trust_remote_code"):
        as_pretrained(sl.Reranking(), folder)


def test_a_modules_pickle_may_hold_only_tensors(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    folder = embedder(tmp_path / "model", Pooling(WIDTH), Dense(WIDTH, 4))
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save({"linear.weight": Touches()}, folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(sl.PlanError, match="UnpicklingError"):
        as_pretrained(sl.Embedding(), folder)
    assert not (tmp_path / "touched").exists()


def test_a_trusted_module_of_the_models_own_runs_and_is_saved(tmp_path):
    folder = embedder(tmp_path / "base", Pooling(WIDTH), Normalize())
    expected = -their_vectors(folder)
    (folder / "negating.py").write_text(
        "from sentence_transformers.base.modules import Normalize\n"
        "class Negate(Normalize):\n"
        "    def forward(self, features):\n"
        "        return {'sentence_embedding': -super().forward(features)['sentence_embedding']}\n"
    )
    change_module(folder, 2, type="negating.Negate")
    for _ in range(2):
        task = opened(sl.Embedding(), folder)
        task.folder.trust_remote_code = True
        task.settle_pretrained()
        loaded = task, task.load_model(for_training=False)
        assert_same(our_vectors(loaded), expected)
        folder = downloaded(loaded, folder.with_name(f"{folder.name}-new"))


@pytest.mark.slow
def test_planning_does_not_import_the_library_and_predicting_imports_no_scikit_learn(tmp_path):
    program = f"""
import sys, sparkloom as sl
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from tests.server.tasks.by_hand import opened
task = opened(sl.Embedding(text_prompt="query"), __import__("pathlib").Path({str(embedder(tmp_path))!r}))
task.settle_pretrained(), task.predictor(InferenceOptions(prompt="query"))
assert "sentence_transformers" not in sys.modules
task.load_model(for_training=False)
assert not {{"sklearn", "torchvision"}} & sys.modules.keys()
assert sys.modules["sentence_transformers.util.similarity"].pairwise_distances([[0]], [[3]]) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_static_embedding_needs_no_task_and_no_config(loom, tmp_path):
    folder = made.static_embedder(tmp_path / "base", Normalize())
    model, texts = loom.pretrained(folder.as_uri()), [*TEXTS, ""]
    assert_same(np.array(model.predict(texts, truncate_dim=5)), their_vectors(folder, texts, truncate_dim=5))
    assert model.evaluate({"text": WORDS, "text_pair": [f"{word} {word}" for word in WORDS]})["accuracy"] == 1
    assert_same(their_vectors(model.download(tmp_path / "new", progress=False)), their_vectors(folder))


@pytest.mark.parametrize("options", [{}, {"lora": sl.LoRA()}], ids=["full", "lora"])
def test_a_job_keeps_a_rerankers_activation_and_prompt(loom, options, tmp_path):
    folder = reranker(tmp_path / "base", activation_fn=torch.nn.Tanh(), **PROMPTED)
    _, model = train(loom, folder, ROWS.to_pylist(), task=sl.Reranking(), learning_rate=1e-12, **options)
    assert_same(np.array([row["score"] for row in model.predict(PAIRS)]), their_scores(folder))
    assert_same(their_scores(model.download(tmp_path / "new", progress=False)), their_scores(folder))
