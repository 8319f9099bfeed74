"""What people see of jobs, models and evaluations, whatever is in their names and labels."""

import json
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from sparkloom import Job, Model
from sparkloom.display import notebook, summaries
from sparkloom.display.model_card import model_card
from sparkloom.evaluation import Evaluation
from sparkloom_protos.v1 import inference_pb2, jobs_pb2, models_pb2
from tests.topics import topic_rows

MARKUP = '<img src=x>"&amp; | `*a*` [b](c)'
MODEL = models_pb2.ModelInfo(
    base_model=MARKUP,
    task={"text_classification": {"text": MARKUP}},
    labels=json.dumps([MARKUP]),
    metrics={MARKUP: 1},
    input_columns=[MARKUP],
)
JOB = jobs_pb2.JobInfo(name=MARKUP, notes=[MARKUP], failure={"message": MARKUP}, model=MODEL, total_steps=1)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def evaluation_of(labels):
    classes = [{"label": json.dumps(label), "support": 1} for label in labels]
    confusion = [{"truth": index, "predicted": 0, "count": index + 1} for index in range(len(labels))]
    return Evaluation(inference_pb2.Evaluation(metrics={"f1": 0.5}, classes=classes, confusion=confusion))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: notebook.job_html(JOB),
        lambda: notebook.Listing([Job(None, JOB)], "Jobs", summaries.job_line)._repr_html_(),
        lambda: notebook.model_html(MODEL),
        lambda: notebook.Listing([Model(None, MODEL)], "Models", summaries.model_line)._repr_html_(),
        lambda: evaluation_of([MARKUP, "b"])._repr_html_(),
        lambda: MarkdownIt().enable("table").render(model_card(MODEL)),
    ],
)
def test_users_text_stays_text(draw):
    page = Page(draw())
    assert MARKUP in page.texts
    assert not page.tags & {"img", "em", "a"}


def test_a_label_cannot_drive_the_terminal():
    assert "\x1b" not in evaluation_of(["\x1b[2J", "b"]).report()


def test_many_classes_get_their_commonest_mistakes_in_place_of_a_matrix():
    lines = evaluation_of(range(300)).report().split("\n\n")[-1].splitlines()
    assert [line.split() for line in lines[:2]] == [["true", "predicted", "rows"], ["299", "0", "300"]]
    assert len(lines) == 21


def test_the_report_equals_scikit_learns(topics):
    rows = topic_rows(30, seed=9)
    for row in rows[:7]:
        row["label"] = "places"
    truth = [row["label"] for row in rows]
    guesses = [each["label"] for each in topics.predict([row["text"] for row in rows])]
    result = topics.evaluate(rows)
    assert result.confusion_matrix() == confusion_matrix(truth, guesses, labels=topics.labels).tolist()
    expected = precision_recall_fscore_support(truth, guesses, labels=topics.labels)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [each[name] for each in result.classes] == pytest.approx(values)
