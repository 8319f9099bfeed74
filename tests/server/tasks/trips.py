"""For each task, settings that are not its defaults, and how another library predicts from its download."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from PIL import Image

from sparkloom_server.tasks.labels import Labels
from tests.server.tasks.audio import recordings
from tests.server.tasks.cases import CASES, IMAGE_EMBEDDING, STUDENT, ZERO_SHOT, Case, small_network
from tests.server.tasks.jobs import weights_in
from tests.server.tasks.students import logits_of, student_folder
from tests.server.tasks.text import text_models
from tests.server.tasks.vision import pictures
from tests.topics import LABELS, tiny_encoder

LONG = " " + " ".join(text_models.sentences(8, seed=1))


@dataclass(frozen=True)
class Trip:
    case: Case
    settings: dict
    # From a download and the inputs to what `essence` keeps of Sparkloom's predictions.
    plain: Callable
    essence: Callable = lambda prediction: prediction
    # From an ONNX session's `run`, its folder and the inputs to the same.
    onnx: Callable | None = None
    # Changes a row of the case.
    row: Callable = lambda row: row
    base: Callable | None = None

    def folder(self):
        """Of the base model."""
        if self.base:
            return self.base()
        return self.case.model(**text_models.ONE_LAYER) if self.onnx else self.case.model()

    @property
    def task(self):
        return replace(self.case.task, **self.settings)

    def rows(self, count, seed):
        return [self.row(row) for row in self.case.rows(count, seed)]


def _tokens(folder, inputs, kind="pt"):
    texts = zip(*inputs, strict=True) if isinstance(inputs[0], tuple) else [inputs]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = isinstance(inputs[0], list)
    return tokenizer(
        *map(list, texts), truncation=True, padding=True, is_split_into_words=words, return_tensors=kind
    )


def _pixels(folder, files, kind="pt"):
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    return transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors=kind)


def _opened(folder):
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder)


def _both_ways(prepare, read):
    """`read` gets the prepared inputs and the logits."""

    def plain(folder, inputs):
        return read(batch := prepare(folder, inputs), _opened(folder)(**batch).logits)

    def onnx(run, folder, inputs):
        return read(batch := prepare(folder, inputs, "np"), torch.tensor(run(None, dict(batch))[0]))

    return {"plain": plain, "onnx": onnx}


def _best_scores(_, logits):
    return logits.softmax(-1).amax(-1).tolist()


def _tags(batch, logits):
    starts = ([batch.word_to_tokens(n, word).start for word in range(2)] for n in range(len(logits)))
    return [row[first].argmax(-1).tolist() for row, first in zip(logits, starts, strict=True)]


def _masks(batch, logits):
    mask = text_models.word_pieces().mask_token_id
    return _best_scores(batch, logits[torch.as_tensor(batch["input_ids"]) == mask])


def _generated(prompt, *, continues):
    def plain(folder, inputs):
        model, tokenizer = _opened(folder), transformers.AutoTokenizer.from_pretrained(folder)
        prompts = [torch.tensor([prompt(folder, tokenizer, each)]) for each in inputs]
        written = (model.generate(ids, max_new_tokens=6)[0, ids.shape[1] * continues :] for ids in prompts)
        return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]

    return {"plain": plain, "essence": lambda answer: answer["text"].strip()}


def _as_chat(_, tokenizer, asked):
    chat = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def _with_prefix(folder, tokenizer, text):
    """transformers has no place for a prefix."""
    prefix = json.loads((folder / "sparkloom_task.json").read_text())["task"]["seq2seq"]["prefix"]
    return tokenizer(prefix + text, truncation=True)["input_ids"]


def _with_a_mood():
    template = "{{ mood }} " + text_models.CHAT_TEMPLATE
    return transformers.GPT2Tokenizer(**text_models._bytes_and("<|endoftext|>"), chat_template=template)


def _padding_on_the_left():
    return transformers.GPT2Tokenizer(**text_models._bytes_and("<|endoftext|>"), padding_side="left")


def _vectors(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts).tolist()


def _reranked(folder, pairs):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu").predict(pairs).tolist()


def _answers(folder, pairs):
    """Of documents that fit one window, for answers of one token."""
    batch = _tokens(folder, pairs)
    output = _opened(folder)(**batch)
    in_context = torch.tensor([[part == 1 for part in batch.sequence_ids(n)] for n in range(len(pairs))])
    best = (output.start_logits + output.end_logits).masked_fill(~in_context, -torch.inf).argmax(1)
    return [batch.token_to_chars(n, int(token)).start for n, token in enumerate(best)]


def _transcripts(folder, files):
    import av

    sounds = [np.hstack([f.to_ndarray()[0] for f in av.open(io.BytesIO(file)).decode()]) for file in files]
    processor, model = transformers.AutoProcessor.from_pretrained(folder), _opened(folder)
    inputs = (processor(sound, sampling_rate=recordings.RATE, return_tensors="pt") for sound in sounds)
    if model.can_generate():
        return [
            processor.decode(model.generate(**each)[0], skip_special_tokens=True).strip() for each in inputs
        ]
    return [processor.decode(model(**each).logits[0].argmax(-1)).strip() for each in inputs]


def _objects(folder, files):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    found = (
        processor.post_process_object_detection(_opened(folder)(**_pixels(folder, [file])), 0.0)[0]
        for file in files
    )
    return [sorted(each["scores"].tolist()) for each in found]


def _image_vectors(folder, files):
    """transformers has no place for `normalize`."""
    saved = json.loads((folder / "sparkloom_task.json").read_text())["task"]["image_embedding"]
    vectors = _opened(folder)(**_pixels(folder, files)).pooler_output
    return (torch.nn.functional.normalize(vectors) if saved["normalize"] else vectors).tolist()


def _zero_shot(folder, texts):
    saved = json.loads((folder / "sparkloom_task.json").read_text())["task"]["zero_shot_classification"]
    model = _opened(folder)
    model.config.label2id = {name: number for number, name in model.config.id2label.items()}
    answers = transformers.pipeline("zero-shot-classification", model=model, tokenizer=str(folder))(
        texts, saved["labels"], hypothesis_template=saved["hypothesis_template"]
    )
    return [each["scores"][0] for each in answers]


def _probed(folder, texts):
    """The embedding model's files are unchanged, so its settings are only in ours."""
    from sentence_transformers import SentenceTransformer

    saved = json.loads((folder / "sparkloom_task.json").read_text())["task"]["probe_classification"]
    model = SentenceTransformer(str(folder), device="cpu")
    model.max_seq_length = saved["embedding"]["max_length"]
    return _best_scores(
        None, logits_of(folder, model.encode(texts, prompt=saved["embedding"]["text_prompt"]))
    )


def _own_module(folder, points):
    (network := small_network()).load_state_dict(weights_in(folder))
    return _best_scores(None, network(torch.tensor(points)))


def _longer(column, **more):
    return lambda row: {**row, column: row[column] + LONG, **{name: make(row) for name, make in more.items()}}


def _score(prediction):
    return prediction["score"]


_TAGS = ["O", "B-PER", "B-LOC"]
_PROMPT = "the park "

TRIPS = {
    "text-classification": Trip(
        CASES["text-classification"],
        {"max_length": 9},
        **_both_ways(_tokens, _best_scores),
        essence=_score,
        row=_longer("body", topic=lambda row: 10 * LABELS.index(row["topic"])),
    ),
    "regression": Trip(
        CASES["text-classification"],
        {"max_length": 7},
        **_both_ways(_tokens, lambda _, logits: logits[:, 0].tolist()),
        essence=lambda prediction: prediction["label"],
        row=_longer("body", topic=lambda row: 500.0 + 100 * LABELS.index(row["topic"])),
    ),
    "decoder-as-classifier": Trip(
        CASES["text-classification"],
        {"max_length": 24},
        **_both_ways(_tokens, _best_scores),
        essence=_score,
        row=lambda row: {**row, "topic": row["topic"] == LABELS[0]},
        base=lambda: text_models.causal(make_tokenizer=_padding_on_the_left, n_layer=1),
    ),
    "token-classification": Trip(
        CASES["token-classification"],
        {"max_length": 16, "stride": 3, "label_names": _TAGS},
        **_both_ways(_tokens, _tags),
        essence=lambda prediction: prediction["tags"][:2],
        row=lambda row: {**row, "tags": list(map(_TAGS.index, row["tags"]))},
    ),
    "causal-lm": Trip(
        CASES["causal-lm"],
        {"chat_template_kwargs": {"mood": "glad"}},
        **_generated(_as_chat, continues=True),
        row=lambda row: {
            "question": [{"role": "user", "content": row["question"][:9]}],
            "answer": [{"role": "assistant", "content": row["answer"]}],
        },
        base=lambda: text_models.causal(make_tokenizer=_with_a_mood),
    ),
    "preference": Trip(
        CASES["preference"],
        {"chat": True},
        **_generated(_as_chat, continues=True),
        row=lambda row: {**row, "ask": row["ask"][:9]},
    ),
    "masked-lm": Trip(
        CASES["masked-lm"],
        {"max_length": 12},
        **_both_ways(_tokens, _masks),
        essence=lambda prediction: prediction["masks"][0]["score"],
    ),
    "seq2seq": Trip(
        CASES["seq2seq"],
        {"prefix": "yes: ", "max_length": 6},
        **_generated(_with_prefix, continues=False),
        row=_longer("source"),
    ),
    "embedding": Trip(
        CASES["embedding"],
        {"pooling": "max", "normalize": True, "text_prompt": _PROMPT, "max_length": 9},
        _vectors,
        onnx=lambda run, folder, texts: run(
            ["sentence_embedding"], dict(_tokens(folder, [_PROMPT + text for text in texts], "np"))
        )[0].tolist(),
        row=_longer("query"),
    ),
    "reranking": Trip(
        CASES["reranking"],
        {"max_length": 12},
        _reranked,
        _score,
        onnx=lambda run, folder, pairs: (
            run(["score"], dict(_tokens(folder, pairs, "np")))[0].ravel().tolist()
        ),
        row=_longer("match"),
    ),
    "question-answering": Trip(
        CASES["question-answering"],
        {"max_length": 20, "stride": 2, "max_answer_length": 1, "allow_no_answer": False},
        _answers,
        lambda prediction: prediction["start"],
    ),
    "zero-shot-classification": Trip(
        ZERO_SHOT,
        {"hypothesis_template": "the {} sat", "max_length": 12},
        _zero_shot,
        _score,
        row=_longer("body"),
    ),
    "speech-recognition-ctc": Trip(
        CASES["speech-recognition-ctc"], {}, _transcripts, lambda prediction: prediction["text"]
    ),
    "speech-recognition-whisper": Trip(
        CASES["speech-recognition-whisper"], {"language": "fr"}, _transcripts, lambda said: said["text"]
    ),
    "image-classification": Trip(
        CASES["image-classification"],
        {"image_size": 48},
        **_both_ways(_pixels, _best_scores),
        essence=_score,
        row=lambda row: {**row, "its label": len(row["its label"])},
        # It reads any size, and has no BatchNorm, whose statistics would move at any learning rate.
        base=lambda: pictures.tiny_image_model("convnext"),
    ),
    "object-detection": Trip(
        CASES["object-detection"], {"image_size": 48}, _objects, lambda found: sorted(map(_score, found))
    ),
    "image-embedding": Trip(
        IMAGE_EMBEDDING,
        {"image_size": 48, "normalize": True},
        _image_vectors,
        onnx=lambda run, folder, files: run(["image_embedding"], dict(_pixels(folder, files, "np")))[
            0
        ].tolist(),
        base=IMAGE_EMBEDDING.model,
    ),
    "probe-classification": Trip(
        STUDENT,
        {},
        _probed,
        _score,
        row=_longer("body"),
        base=lambda: student_folder(
            tiny_encoder(),
            ["text"],
            Labels([30, 10, 20], "int32"),
            embedding={"text_prompt": _PROMPT, "max_length": 9},
        ),
    ),
    "custom-task": Trip(CASES["custom-task"], {}, _own_module, _score),
}
