"""Real models on real data, before and after tuning: python -m benchmarks.tasks --data FOLDER [NAME ...]"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
import transformers

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.serving import stock_server
from benchmarks.speed.work import CHAT_MODEL
from sparkloom_server.evaluation.texts import answer_tally
from sparkloom_server.tasks.audio.audio_decoding import decode_audio
from tests.server.tasks.audio.recordings import RATE, as_file


def before_and_after(loom, name, task, training, held_out, **options):
    base = loom.pretrained(name, task=task)
    print("before:", dict(base.evaluate(held_out, precision="fp32")), flush=True)
    tuned = loom.train(name, training, task=task, **options).wait(progress=False)
    print("after:", dict(tuned.evaluate(held_out, precision="fp32")), flush=True)
    return base, tuned


def similarity(loom, data):
    training, held_out = (data_sets.stsb(data, split) for split in ("train", "test"))
    task = sl.Embedding(score="score")
    before_and_after(loom, "sentence-transformers/all-MiniLM-L6-v2", task, training, held_out, epochs=1)


def reranking(loom, data):
    """As the published figures do, on the questions that have both a right and a wrong answer."""
    training, rows = (data_sets.trec_qa(data, split) for split in ("train", "test"))
    right, wrong = ({row["text"] for row in rows if row["label"] == label} for label in (1, 0))
    held_out = [row for row in rows if row["text"] in right & wrong]
    before_and_after(
        loom, "cross-encoder/ms-marco-MiniLM-L6-v2", sl.Reranking(), training, held_out, epochs=1
    )


def speech(loom, data):
    rows = data_sets.spoken_digits(data)
    training, held_out = (
        [row for row in rows if (row["speaker"] == "nicolas") == held] for held in (False, True)
    )
    before_and_after(loom, "facebook/wav2vec2-base-960h", sl.SpeechRecognition(), training, held_out)


def transcripts(loom, data):
    """Of single digits and, for Whisper, of all of them joined."""
    files = [row["audio"] for row in data_sets.spoken_digits(data)[::10]]
    sounds = [decode_audio(file, RATE) for file in files]
    joined = np.concatenate([np.pad(sound, (0, RATE)) for sound in sounds])
    for name, more in (("facebook/wav2vec2-base-960h", []), ("openai/whisper-tiny", [joined])):
        pipeline = transformers.pipeline("automatic-speech-recognition", name)
        options = {"num_beams": 1} if more else {}
        expected = [pipeline(sound, **options)["text"].strip() for sound in sounds]
        expected += [pipeline(sound, return_timestamps=True, **options)["text"].strip() for sound in more]
        found = loom.pretrained(name).predict([*files, *map(as_file, more)])
        same = sum(row["text"] == text for row, text in zip(found, expected, strict=True))
        print(f"{name}: {same} of {len(expected)} equal those of transformers' pipeline", flush=True)


def preference(loom, data):
    rows = [row for row in data_sets.preferences(data) if row["chosen"] != row["rejected"]]
    random.Random(0).shuffle(rows)
    # The short system message stands in for the template's longer one.
    system = {"role": "system", "content": "Answer."}
    rows = [{**row, "prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in rows]
    options = {"lora": sl.LoRA(target_modules="all-linear"), "epochs": 1, "workers": 2, "batch_size": 2}
    models = before_and_after(
        loom, CHAT_MODEL, sl.Preference(), rows[100:400], rows[:100], precision="fp32", **options
    )
    base, tuned = (
        np.array([model.evaluate([row], precision="fp32")["margin"] for row in rows[:100]])
        for model in models
    )
    print("Pairs whose margin rose, which is TRL's accuracy:", (tuned > base).mean(), flush=True)
    print(models[1].generate([row["prompt"] for row in rows[:3]], max_new_tokens=24, precision="fp32"))


@torch.inference_mode()
def answers(loom, data):
    name, rows = "distilbert/distilbert-base-cased-distilled-squad", data_sets.xquad(data)[::2]
    print("Sparkloom:", dict(loom.pretrained(name).evaluate(rows, precision="fp32")), flush=True)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), []
    for row in rows:
        inputs = tokenizer(row["question"], row["context"], truncation="only_second", return_tensors="pt")
        output, own = model(**inputs), [n for n, part in enumerate(inputs.sequence_ids()) if part == 1]
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        _, first, last = max(
            (starts[a] + ends[b], a, b) for a in own for b in range(a, min(a + 30, own[-1] + 1))
        )
        texts.append(row["context"][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end])
    tally = answer_tally(texts, [[row["answer"]] for row in rows])
    print(
        "plain transformers:", {name: tally[name] / len(rows) for name in ("exact_match", "f1")}, flush=True
    )


def main():
    works = {
        work.__name__: work for work in (similarity, reranking, speech, transcripts, preference, answers)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("names", nargs="*", help=", ".join(works))
    arguments = parser.parse_args()
    with stock_server("local[2]") as (_, url), sl.connect(url) as loom:
        for name in arguments.names or works:
            print(name, flush=True)
            works[name](loom, arguments.data)


if __name__ == "__main__":
    main()
