import json

import pytest
import torch
import transformers
from playwright.sync_api import expect

import sparkloom as sl
from tests.client.ui.team import MARKUP
from tests.routers import logits_by_hand, router
from tests.server.tasks.text.text_models import causal, encoder, tagger
from tests.server.tasks.vision.pictures import file_of, noise, tiny_image_model
from tests.server.tasks.vision.seeing_models import photo, seeing_folder
from tests.topics import LABELS


def run(page):
    with page.expect_response("**/try*"):
        page.get_by_role("button", name="Run").click()
    expect(page.locator("#try form")).not_to_have_attribute("aria-busy", "true")
    return page.locator("#answer")


def prediction(page):
    answer = run(page)
    assert answer.locator("pre").count(), answer.inner_text()
    return json.loads(answer.locator("pre").text_content())


def choose(page, content):
    page.locator("[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content})


def shown_scores(page):
    return dict(text.split("\n") for text in page.locator(".scores li").all_inner_texts())


@pytest.mark.parametrize("user", ["writer", "reader", "admin"])
def test_a_text_gets_the_scores_of_plain_torch(visit, user):
    text = "the cat likes paris and rome"
    page = visit(user, "models/router/2?owner=support")
    page.get_by_label("text", exact=True).fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".scores")).to_be_visible()
    [scores] = logits_by_hand(router(), [{"text": text}]).softmax(-1).tolist()
    assert shown_scores(page) == {label: f"{score:.1%}" for label, score in zip(LABELS, scores, strict=True)}
    assert next(iter(shown_scores(page))) == "places"


def test_a_long_text_is_said_to_be_cut_and_a_label_stays_text(visit):
    page = visit("reader", "models/topics/1")
    page.locator("textarea").fill("cat " * 5000)
    assert "was cut to fit" in run(page).inner_text()
    assert MARKUP in shown_scores(page)


def test_an_image_gets_the_scores_of_plain_transformers(team, visit):
    team.upload("pictures", folder := tiny_image_model("vit"))
    page, image = visit("reader", "models/pictures/1"), noise(40, 30)
    choose(page, file_of(image))
    expect(page.get_by_alt_text("The chosen image")).to_be_visible()
    run(page)
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    with torch.no_grad():
        pixels = transformers.ViTImageProcessorPil.from_pretrained(folder)(image, return_tensors="pt")
        [scores] = model(**pixels).logits.softmax(-1).tolist()
    assert shown_scores(page) == {model.config.id2label[n]: f"{score:.1%}" for n, score in enumerate(scores)}

    choose(page, b"not an image")
    assert "image" in run(page).locator(".bad").inner_text()
    choose(page, b"")
    assert "not empty" in run(page).inner_text()
    choose(page, bytes(16_000_001))
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#answer")).to_have_text("The input is over the console's limit of 16 MB.")

    send = """(form, value) => {
        const body = new FormData();
        body.set("input-0", value ?? new Blob([new Uint8Array(17e6)]));
        return fetch(form.action, {method: "POST", body}).then(answer => answer.text());
    }"""
    (path := team.folder / "private.png").write_bytes(file_of(image))
    assert "Choose a file" in page.locator("#try form").evaluate(send, str(path))
    assert "limit of 16 MB" in page.locator("#try form").evaluate(send, None)


def test_a_language_model_takes_an_image_if_it_sees(team, visit):
    text = "What is {this}?\nSay."
    model = team.upload("seeing", seeing_folder())
    page = visit("reader", "models/seeing/1")
    page.locator("textarea").fill(text)
    alone = prediction(page)
    assert [alone] == model.generate([text])
    choose(page, photo(1))
    chat = [
        {"role": "user", "content": [{"type": "image", "image": photo(1)}, {"type": "text", "text": text}]}
    ]
    assert [prediction(page)] == model.generate([chat]) != [alone]

    team.upload("blind", causal())
    page.goto("models/blind/1")
    page.locator("textarea").fill(text)
    choose(page, photo(1))
    assert "image" in run(page).locator(".bad").inner_text()


@pytest.mark.parametrize(
    ("folder", "task", "texts", "as_input"),
    [
        (tagger, None, ["ada likes paris"], "ada likes paris"),
        (encoder, sl.Embedding(), ["the cat"], "the cat"),
        (router, sl.TextClassification(text_pair="second"), ["cat", "rome"], ("cat", "rome")),
        (
            seeing_folder,
            sl.CausalLM(messages="chat", tools="tools"),
            ["Hi"],
            [{"role": "user", "content": "Hi"}],
        ),
    ],
)
def test_other_tasks_give_what_python_gives(team, visit, folder, task, texts, as_input):
    model = team.upload("other", folder(), task)
    page = visit("reader", f"models/other/{model.version}")
    for box, text in zip(page.locator("textarea").all(), texts, strict=True):
        box.fill(text)
    shown, [expected] = prediction(page), model.predict([as_input])
    assert shown == expected or {name: shown[name] for name in expected} == expected
