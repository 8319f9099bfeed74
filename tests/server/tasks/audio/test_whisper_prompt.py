import json
import shutil
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom.cli import console, main
from sparkloom_server.training.adaptation import AdaptedModel
from tests.server.tasks import by_hand
from tests.server.tasks.audio.recordings import RATE, as_file, tiny_ctc, tiny_whisper, tone
from tests.server.tasks.jobs import train

SOUNDS = [tone(400, 0.3), tone(1500, 0.7), tone(900, 0.5)]
ROWS = pa.table({"audio": list(map(as_file, SOUNDS)), "label": ["ab"] * 3})
EN, FR, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 258, 259, 260, 261, 263


def checkpoint(folder, settings):
    shutil.copytree(tiny_whisper(), folder)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def by_transformers(folder, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    written = model.generate(**processor(SOUNDS, sampling_rate=RATE, return_tensors="pt"), **options)
    return [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]


def texts(predictions):
    return [row["text"] for row in predictions]


def test_each_prompt_gives_other_transcripts():
    prompts = [{"language": a, "task": b} for a in ("en", "fr") for b in ("transcribe", "translate")]
    assert len({tuple(by_transformers(tiny_whisper(), **prompt)) for prompt in prompts}) == 4


@pytest.mark.parametrize(
    ("settings", "given", "language", "task"),
    [
        ({}, "fr", "fr", "transcribe"),
        ({}, None, None, "transcribe"),
        ({"task": "translate"}, None, None, "translate"),
        ({"task": "translate"}, "French", "fr", "translate"),
        ({"language": "<|fr|>"}, None, "fr", "transcribe"),
        ({"language": "french", "task": "translate"}, "en", "en", "translate"),
        ({"forced_decoder_ids": [[1, FR], [2, TRANSLATE], [3, NO_TIMESTAMPS]]}, None, "fr", "translate"),
        ({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, "en", "en", "translate"),
        ({"forced_decoder_ids": [[1, EN], [2, TRANSLATE]], "language": "fr"}, None, "fr", "transcribe"),
    ],
)
def test_the_prompt_holds_in_predictions_the_loss_and_the_saved_model(
    tmp_path, settings, given, language, task
):
    folder, options = checkpoint(tmp_path / "base", settings), sl.SpeechRecognition(language=given)
    expected = by_transformers(tiny_whisper(), language=language, task=task)
    ours, model = by_hand.as_pretrained(options, folder)
    assert texts(by_hand.predict(ours, model, ROWS)) == expected

    processor = transformers.AutoProcessor.from_pretrained(folder)
    features = processor(SOUNDS, sampling_rate=RATE, return_tensors="pt").input_features
    spoken = [f"<|{language}|>"] * 3 if language else map(processor.decode, model.detect_language(features))
    whole = [f"<|startoftranscript|>{each}<|{task}|><|notimestamps|> ab<|endoftext|>" for each in spoken]
    ids = processor.tokenizer(whole, add_special_tokens=False, return_tensors="pt").input_ids
    logits = model(features, decoder_input_ids=ids[:, :-1]).logits[:, 3:]
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 4:]).item()
    assert by_hand.evaluate(ours, model, ROWS)["loss"] == pytest.approx(loss, rel=1e-4)

    AdaptedModel(
        by_hand.for_training(options, folder, ROWS), 0, torch.device("cpu"), torch.float32, paged=False
    ).save(tmp_path / "new", "")
    assert by_transformers(tmp_path / "new") == expected
    assert (
        texts(by_hand.predict(*by_hand.as_pretrained(sl.SpeechRecognition(), tmp_path / "new"), ROWS))
        == expected
    )


def test_a_call_can_name_another_language(tmp_path):
    folder = checkpoint(tmp_path / "base", {"task": "translate"})
    loaded = by_hand.as_pretrained(sl.SpeechRecognition(language="fr"), folder)
    assert texts(by_hand.predict(*loaded, ROWS, language="en")) == by_transformers(folder, language="en")
    assert texts(by_hand.predict(*loaded, ROWS)) == by_transformers(folder, language="fr")


@pytest.mark.parametrize(("folder", "message"), [(tiny_ctc, "Only Whisper"), (tiny_whisper, "not know")])
def test_a_call_with_a_language_that_the_model_lacks_is_refused(folder, message):
    with pytest.raises(sl.PlanError, match=message):
        by_hand.predict(*by_hand.as_pretrained(sl.SpeechRecognition(), folder()), ROWS, language="de")


@pytest.mark.parametrize("folder", [tiny_ctc, tiny_whisper])
def test_silence_has_an_empty_text(folder):
    loaded, silence = by_hand.as_pretrained(sl.SpeechRecognition(), folder()), np.zeros(3 * RATE, np.float32)
    files = [as_file(silence), ROWS["audio"][0].as_py(), as_file(silence[:800], RATE, "mp3", "libmp3lame")]
    spoken = texts(by_hand.predict(*loaded, ROWS))[0]
    assert spoken
    assert texts(by_hand.predict(*loaded, pa.table({"audio": files}))) == ["", spoken, ""]
    assert by_hand.evaluate(*loaded, pa.table({"audio": files[:1], "label": [""]}))["wer"] == 0


def test_language_and_task_survive_download_upload_and_further_training(loom, tmp_path, capsys, monkeypatch):
    base, rows = checkpoint(tmp_path / "base", {"task": "translate"}), ROWS.to_pydict()
    slowly = {"max_steps": 1, "optimizer": sl.AdamW(lr=1e-12)}
    expected = by_transformers(base, language="fr")
    _, tuned = train(loom, base, rows, task=sl.SpeechRecognition(language="fr"), **slowly)
    assert by_transformers(tuned.download(tmp_path / "tuned")) == expected
    uploaded = loom.upload(tmp_path / "tuned", name="french", task=sl.SpeechRecognition())
    further = loom.train(uploaded, rows, name="french", lora=sl.LoRA(r=2), **slowly).wait()
    assert texts(further.predict(rows["audio"])) == expected
    assert by_transformers(further.download(tmp_path / "further")) == expected

    (tmp_path / "a.wav").write_bytes(rows["audio"][0])
    flags = ["--input", str(tmp_path / "a.wav"), "--language", "en", "--json"]
    monkeypatch.setattr(console, "connect", lambda remote: nullcontext(loom))
    capsys.readouterr()
    assert main(["predict", "french", *flags]) == 0
    assert (
        json.loads(capsys.readouterr().out)["prediction"]["text"] == by_transformers(base, language="en")[0]
    )
