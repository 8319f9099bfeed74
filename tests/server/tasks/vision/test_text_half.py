import io
import shutil

import pandas as pd
import pyarrow as pa
import pytest
import sentencepiece
import torch
import transformers
from torch.nn import functional

import sparkloom as sl
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.tasks.text.sentence_models.vetting import TWO_HALVES
from tests.comparing import near
from tests.server.tasks import by_hand
from tests.server.tasks.text import text_models
from tests.server.tasks.vision import pictures
from tests.server.tasks.vision.image_encoders import plain_vectors, tiny_encoder

LIMIT = 24
TEXTS = ["the cat", "", "a dog sat on a mat", "the cat sat " * 200, "cat.jpg"]
FILES = pictures.rectangles(2)["image"].to_pylist()


def siglip_tokenizer(folder):
    """As the hub's, it gives no attention mask."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:3]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    return transformers.SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])


def with_texts(kind, folder, tokenizer=None, **settings):
    """A tiny model with a tokenizer, saved in the folder."""
    tokenizer = tokenizer or (siglip_tokenizer(folder) if kind == "siglip" else text_models.word_pieces())
    source, other = tiny_encoder(kind)
    config = transformers.AutoConfig.from_pretrained(source)
    config.text_config.update(
        {
            "vocab_size": len(tokenizer),
            # AltCLIP counts its positions from after the pad token's id.
            "max_position_embeddings": LIMIT + (kind == "altclip"),
            "pad_token_id": tokenizer.pad_token_id,
            "bos_token_id": None,
            "eos_token_id": tokenizer("")["input_ids"][-1],
            **settings,
        }
    )
    torch.manual_seed(0)
    model = type(other)(config).eval()
    for weight in (each for each in model.parameters() if each.dim() > 1):
        torch.nn.init.kaiming_normal_(weight)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model


@torch.no_grad()
def plain_text_vectors(folder, model, texts=TEXTS):
    """Each text by itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    padding = "max_length" if model.config.model_type.startswith("siglip") else False
    inputs = [
        tokenizer(text, padding=padding, truncation=True, max_length=LIMIT, return_tensors="pt")
        for text in texts
    ]
    return torch.cat([model.get_text_features(**each).pooler_output for each in inputs])


def answers(folder, task=None, **options):
    task, model = by_hand.as_pretrained(task or sl.ImageEmbedding(), folder)
    with torch.inference_mode():
        run = task.predictor(InferenceOptions(**options)).run
        return run(by_hand.engine_of(model), pa.table({"image": TEXTS}))


@pytest.mark.parametrize("kind", TWO_HALVES)
def test_vectors_are_those_of_transformers_in_any_batch(kind, tmp_path):
    expected = plain_text_vectors(tmp_path, with_texts(kind, tmp_path))
    assert expected[0].tolist() != near(expected[2].tolist(), 1e-3)
    for batch_size in (1, 5):
        found = answers(tmp_path, batch_size=batch_size)
        assert found.values.to_pylist() == near(expected.tolist())
        assert list(found.truncated) == [False, False, False, True, False]
    assert by_hand.opened(sl.ImageEmbedding(), tmp_path).vector_space().inputs == ("image", "text")


def test_a_vector_in_int8_is_the_same_in_any_batch(tmp_path):
    model = with_texts("clip", tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=4)
    task, engine = with_engine(by_hand.opened(sl.ImageEmbedding(), tmp_path), "cpu", "int8")
    texts = text_models.sentences(200, longest=20)

    def vectors(batch_size):
        run = task.predictor(InferenceOptions(precision="int8", batch_size=batch_size)).run
        with torch.inference_mode():
            return torch.tensor(run(engine, pa.table({"image": texts})).values.to_pylist())

    together, exact = vectors(200), plain_text_vectors(tmp_path, model, texts)
    torch.testing.assert_close(together, vectors(1), rtol=0, atol=1e-4)
    assert (together - exact).norm() < 0.1 * exact.norm()


def test_an_old_clip_does_not_take_padding_for_the_end(tmp_path):
    tokenizer = text_models.word_pieces()
    tokenizer.add_special_tokens({"pad_token": "<highest>"})
    expected = plain_text_vectors(tmp_path, with_texts("clip", tmp_path, tokenizer, eos_token_id=2))
    assert answers(tmp_path, batch_size=5).values.to_pylist() == near(expected.tolist())


def test_vectors_are_normalized_before_they_are_truncated(tmp_path):
    expected = functional.normalize(plain_text_vectors(tmp_path, with_texts("clip", tmp_path)))
    found = answers(tmp_path, sl.ImageEmbedding(normalize=True), truncate_dim=5)
    assert found.values.to_pylist() == near(expected[:, :5].tolist())


@pytest.mark.parametrize("kind", ["dinov2", "siglip"])
def test_a_model_without_a_text_half_or_a_tokenizer_reads_only_images(kind):
    folder = tiny_encoder(kind)[0]
    assert by_hand.opened(sl.ImageEmbedding(), folder).vector_space().inputs == ("image",)
    with pytest.raises(sl.DataError, match="holds string, not the bytes of image files"):
        answers(folder)


def test_the_task_for_texts_names_the_right_one():
    with pytest.raises(sl.PlanError, match=r"Open it with task=sl\.ImageEmbedding\(\)"):
        by_hand.as_pretrained(sl.Embedding(), tiny_encoder("clip")[0])


def test_a_string_is_a_text_only_where_it_cannot_be_a_path(loom, tmp_path):
    plain = with_texts("clip", tmp_path)
    texts, images = (
        plain_text_vectors(tmp_path, plain).tolist(),
        plain_vectors(tmp_path, plain, FILES).tolist(),
    )
    clip = loom.pretrained(tmp_path.as_uri())
    (path := tmp_path / "cat.png").write_bytes(FILES[0])

    with pytest.warns(sl.PredictionWarning, match="cut"):
        assert clip.predict({"text": [*TEXTS, None]}) == near([*texts, None])
    for inputs in ([{"text": TEXTS[0]}], pd.DataFrame({"Text": TEXTS[:1]}), pa.table({"text": TEXTS[:1]})):
        assert clip.predict(inputs) == near(texts[:1])
    for inputs in ([str(path)], {"image": [str(path)], "text": ["a"]}):
        assert clip.predict(inputs) == near(images[:1])

    rows = loom.spark.createDataFrame([(1, TEXTS[2], FILES[1])], "id int, caption string, image binary")
    both = clip.transform(rows, input_columns="caption").select("prediction", clip("image")).first()
    assert list(both) == near([texts[2], images[1]])

    paths = {"id": [1], "image": [str(path)]}
    with pytest.raises(sl.DataError, match="'image' holds strings"):
        clip.transform(paths)
    with pytest.raises(sl.DataError, match="'image' holds strings"):
        loom.score(clip, paths, to=(tmp_path / "out").as_uri(), key="id")
