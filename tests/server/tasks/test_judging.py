"""Each task's judgments of labels, without Spark, beside the outputs of plain transformers and torch."""

import io

import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import sparkloom as sl
from sparkloom_protos.errors import DataError
from sparkloom_server.inference.prediction import answer_rows
from sparkloom_server.store.class_names import with_class_names
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.comparing import near
from tests.server.tasks import by_hand
from tests.server.tasks.cases import ZERO_SHOT
from tests.server.tasks.text.text_models import TAGS, sentences, tagger, tiny, word_pieces
from tests.server.tasks.vision.pictures import rectangles, tiny_image_model
from tests.topics import LABELS, tiny_classifier

TEXT, TEXTS = sl.TextClassification(), sentences(3)


def classifier(**settings):
    return tiny("bert", "AutoModelForSequenceClassification", word_pieces, **settings)


def several_labels():
    return classifier(tags=LABELS, problem_type="multi_label_classification", initializer_range=1.0)


def judged(task, model, inputs, labels, class_names=()):
    """The columns of the judgments, and each row's error."""
    labels = pa.array(labels)
    judge = task.judge(with_class_names(pa.field("label", labels.type), class_names), 0)
    backend = LocalBackend(task, by_hand.engine_of(model.eval()))
    values, errors, _ = answer_rows(judge, backend, (pa.array(inputs), labels), None)
    assert values.type == judge.output_type
    return (*(each.to_pylist() for each in values.flatten()), errors.to_pylist())


@torch.inference_mode()
def logits_of(folder, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])


@pytest.mark.parametrize(
    ("labels", "class_names", "spelled"),
    [
        (LABELS, (), LABELS),
        (pa.array([0, 1, 2], pa.int8()), (), [0, 1, 2]),
        ([0.0, 1.0, 2.0], (), [0.0, 1.0, 2.0]),
        ([2, 0, 1], ("People", "Places", "Animals"), [2, 0, 1]),
    ],
)
def test_a_suggestion_is_written_as_the_labels_are(labels, class_names, spelled):
    task, model = by_hand.as_pretrained(TEXT, tiny_classifier())
    expected = logits_of(tiny_classifier(), TEXTS).softmax(-1)
    suggested, scores, unknown, _ = judged(task, model, TEXTS, labels, class_names)
    assert scores == near((1 - expected.diagonal()).tolist())
    assert suggested == [spelled[best] for best in expected.argmax(-1)] and unknown == [[]] * 3


def test_a_label_in_another_case_is_no_mistake_and_an_unknown_one_is():
    [expected] = logits_of(tiny_classifier(), ["cat"]).softmax(-1)
    best = LABELS[expected.argmax()]
    task, model = by_hand.as_pretrained(TEXT, tiny_classifier())
    suggested, scores, unknown, _ = judged(task, model, ["cat"] * 3, [best.upper(), "plants", None])
    assert suggested == [best.upper(), best, None]
    assert scores[:2] == near([1 - expected.max().item(), 1]) and scores[2] is None
    assert unknown == [[], ['"plants"'], None]


def test_a_column_that_cannot_hold_every_class_gets_names():
    task, model = by_hand.as_pretrained(TEXT, tiny_classifier())
    expected = logits_of(tiny_classifier(), TEXTS).softmax(-1)
    suggested, scores, *_ = judged(task, model, TEXTS, [0, 1, 0], ("places", "people"))
    assert suggested == [LABELS[best] for best in expected.argmax(-1)]
    assert scores == near((1 - expected[[0, 1, 2], [2, 1, 2]]).tolist())


@pytest.mark.parametrize("values", [[False, True], [-1, 1], [0.5, 1.5]])
def test_one_output_gives_two_classes(values):
    folder = classifier(num_labels=1)
    task, model = by_hand.as_pretrained(TEXT, folder)
    task.labels = Labels(values, str(pa.array(values).type), one_output=True)
    expected = logits_of(folder, TEXTS[:2])[:, 0].sigmoid().tolist()
    suggested, scores, *_ = judged(task, model, TEXTS[:2], values)
    assert scores == near([expected[0], 1 - expected[1]])
    assert suggested == [values[each > 0.5] for each in expected]


@pytest.mark.parametrize("form", [None, bool, int, float, str])
def test_several_labels_are_as_doubtful_as_the_worst_class(form):
    def written(marks):
        return (
            list(map(form, marks)) if form else [name for name, on in zip(LABELS, marks, strict=True) if on]
        )

    marks, expected = [[1, 0, 1], [0, 0, 0], [0, 1, 0]], logits_of(several_labels(), TEXTS).sigmoid()
    task, model = by_hand.as_pretrained(TEXT, several_labels())
    suggested, scores, *_ = judged(task, model, TEXTS, list(map(written, marks)))
    assert scores == near((torch.tensor(marks) - expected).abs().amax(-1).tolist())
    assert suggested == list(map(written, (expected >= 0.5).int().tolist())) and any(map(any, suggested))


def test_bad_lists_of_labels():
    task, model = by_hand.as_pretrained(TEXT, several_labels())
    [chosen] = logits_of(several_labels(), ["cat"]) >= 0
    agreed = [name.upper() for name, on in zip(LABELS, chosen, strict=True) if on][::-1]
    suggested, scores, unknown, errors = judged(task, model, ["cat"] * 3, [agreed, ["x", "y"], [None]])
    assert suggested[0] == agreed and scores[0] < 0.5
    assert (scores[1:], unknown[1]) == ([1, None], ['"x"', '"y"']) and "holds a null" in errors[2]
    with pytest.raises(DataError, match="each of the model's 3 classes"):
        judged(task, model, ["cat"], [[True, False]])


def test_a_number_is_as_doubtful_as_it_is_far_from_the_prediction():
    folder = classifier(num_labels=1)
    task, model = by_hand.as_pretrained(TEXT, folder)
    expected = logits_of(folder, TEXTS)[:, 0]
    suggested, scores, _, errors = judged(task, model, TEXTS, [-4.0, 0.25, float("inf")])
    assert suggested[:2] == near(expected[:2].tolist()) and scores[2] is None and "infinite" in errors[2]
    assert scores[:2] == near((expected[:2] - torch.tensor([-4, 0.25])).abs().tolist())
    with pytest.raises(DataError, match="predicts one number"):
        judged(task, model, TEXTS, LABELS)


def test_images_and_one_that_is_broken():
    folder, files = tiny_image_model("vit"), rectangles(2)["image"].to_pylist()
    task = by_hand.for_training(sl.ImageClassification(), folder, pa.table({"image": files, "label": [0, 1]}))
    model, processor = task.load_model(for_training=True).eval(), task.processor
    pixels = processor([Image.open(io.BytesIO(file)).convert("RGB") for file in files], return_tensors="pt")
    expected = model(**pixels).logits.softmax(-1)
    suggested, scores, _, errors = judged(task, model, [b"no image", *files], [0, 0, 1])
    assert scores[1:] == near((1 - expected.diagonal()).tolist()) and scores[0] is None and errors[0]
    assert suggested == [None, *expected.argmax(-1).tolist()]
    assert judged(task, model, [b""], [0])[1] == [None]


def test_a_zero_shot_model():
    names, folder = ZERO_SHOT.fields["labels"], ZERO_SHOT.model()
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, label2id={"entailment": 2}
    )
    pipeline = transformers.pipeline("zero-shot-classification", plain, tokenizer=word_pieces(), device="cpu")
    answers = pipeline(TEXTS, names)
    suggested, scores, *_ = judged(*by_hand.as_pretrained(ZERO_SHOT.task, folder), TEXTS, names)
    assert suggested == [answer["labels"][0] for answer in answers]
    wanted = zip(answers, names, strict=True)
    assert scores == near([1 - answer["scores"][answer["labels"].index(name)] for answer, name in wanted])


@pytest.mark.parametrize("aligned", [False, True])
def test_a_sentence_is_as_doubtful_as_its_worst_tag(aligned):
    words, tags = ["ada", "xyz", "in", "rome"], [1, 2, -100, 3]
    inputs = transformers.AutoTokenizer.from_pretrained(tagger())(" ".join(words), return_tensors="pt")
    logits = transformers.AutoModelForTokenClassification.from_pretrained(tagger())(**inputs).logits[0]
    firsts = [inputs.word_to_tokens(word).start for word in (0, 1, 3)]
    expected = logits[firsts].softmax(-1)

    def written(three):
        by_token = dict(zip(firsts, three, strict=True))
        return (
            [by_token.get(n, -100) for n in range(len(logits))] if aligned else [*three[:2], -100, three[2]]
        )

    task, model = by_hand.as_pretrained(sl.TokenClassification(aligned=aligned), tagger())
    given = [written([1, 2, 3]), written([1, 9, 3]), written([-100] * 3), tags[:2]]
    suggested, scores, unknown, errors = judged(task, model, [words] * 4, given)
    assert scores[0] == near(1 - expected[[0, 1, 2], [1, 2, 3]].min().item()) and scores[1:] == [
        1,
        None,
        None,
    ]
    assert suggested[:2] == [written(expected.argmax(-1).tolist())] * 2 and unknown[:2] == [[], ["9"]]
    assert errors[2] and "A row has" in errors[3]
    if not aligned:
        named = judged(task, model, [words], [[TAGS[1], TAGS[2], None, TAGS[3]]])
        assert named[0] == [[TAGS[tag] if tag >= 0 else None for tag in suggested[0]]]


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("mse", 1)])
def test_a_users_module_is_judged_by_its_own_output(loss, outputs, tmp_path):
    options = sl.CustomTask(
        model_fn=lambda: nn.Linear(1, outputs), loss=loss, features="x", label="y", output_fn=lambda out: -out
    )
    points = [[-2.0], [3.0]]
    task = by_hand.for_training(options, tmp_path, pa.table({"x": points, "y": [0, 1]}))
    model = task.load_model(for_training=True)
    output = model(torch.tensor(points))
    expected = 1 - output.softmax(-1).diagonal() if outputs > 1 else (output[:, 0] - torch.arange(2)).abs()
    scores = judged(task, model, [*points, [None]], [0, 1, 1])[1]
    assert scores[:2] == near(expected.tolist()) and scores[2] is None
