import math
import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import sparkloom as sl
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.generation.choices import choice_probabilities
from sparkloom_server.models.backend import Request
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.server.tasks.by_hand import as_pretrained
from tests.server.tasks.text.prompts.asking import ask, chat_model, log_probability, tokens_read
from tests.server.tasks.text.text_models import encoder_decoder, sentences

CHOICES = ["ca", "c", "cat", "cb", "d", "e", "cat sat on the mat in paris"]
QUESTIONS = sentences(5, longest=5)


def check(loaded, expected, **options):
    for answer, shares in zip(
        ask(loaded, QUESTIONS, choices=CHOICES, all_scores=True, **options), expected, strict=True
    ):
        assert [each["label"] for each in answer["scores"]] == CHOICES
        assert [each["score"] for each in answer["scores"]] == pytest.approx(shares.tolist(), rel=2e-3, abs=0)
    answers = ask(loaded, QUESTIONS, choices=CHOICES, batch_size=2, **options)
    assert [answer["text"] for answer in answers] == [CHOICES[shares.argmax()] for shares in expected]
    assert [answer["score"] for answer in answers] == pytest.approx(
        [float(each.max()) for each in expected], abs=1e-3
    )
    texts = ask(loaded, QUESTIONS, choices=CHOICES, text_only=True, **options)
    assert texts == [answer | {"score": None} for answer in answers]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4}), ("bloom", {}), ("mamba", {})],
)
def test_a_choice_has_the_probability_of_that_whole_answer(model_type, settings):
    task, model = loaded = chat_model(model_type, **settings)
    prompts = task.token_ids([f"<user>{text}<end><assistant>" for text in QUESTIONS])
    answers = task.token_ids([f"{choice}<end>" for choice in CHOICES])
    scores = torch.tensor([[log_probability(model, prompt, each) for each in answers] for prompt in prompts])
    check(loaded, scores.softmax(1), chat=True)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_decoder_chooses_too(model_type):
    task, model = loaded = as_pretrained(sl.Seq2Seq(), encoder_decoder(model_type))
    prompts, answers = task.tokenizer(QUESTIONS).input_ids, task.tokenizer(text_target=CHOICES).input_ids
    scores = torch.tensor([[log_probability(model, prompt, each) for each in answers] for prompt in prompts])
    check(loaded, scores.softmax(1))


def test_after_plain_text_a_choice_does_not_get_the_share_of_a_longer_one():
    task, model = loaded = chat_model()
    longer = {"c": ["ca", "cb"], "ca": ["cat"], "cat": [CHOICES[-1]]}

    def share(prompt, choice):
        spellings = task.token_ids([choice, f" {choice}"])
        return sum(log_probability(model, prompt, each).exp() for each in spellings)

    shares = torch.tensor(
        [
            [
                share(prompt, each) - sum(share(prompt, other) for other in longer.get(each, ()))
                for each in CHOICES
            ]
            for prompt in task.token_ids(QUESTIONS)
        ]
    )
    check(loaded, shares / shares.sum(1, keepdim=True))


def test_the_likeliest_answer_need_not_begin_with_the_likeliest_token():
    after = {(): [0, 0.6, 0.4], (1,): [0, 0.5, 0.5], (2,): [1.0, 0, 0]}
    found = choice_probabilities(
        lambda steps: torch.tensor([after[start] for _, start in steps]).log(),
        [[0]],
        {(1, 1): 0, (1, 2): 1, (2, 0): 2},
        1e-3,
        1,
    )
    assert found.tolist() == [pytest.approx([0.3, 0.3, 0.4])]


@pytest.mark.parametrize("seed", range(100))
def test_a_search_that_stops_early_finds_the_choice_that_a_whole_one_does(seed):
    """With answers that begin with others, and choices that have several spellings."""
    chance = random.Random(seed)
    answers = list({tuple(chance.choices(range(3), k=chance.randint(1, 4))): None for _ in range(12)})
    spellings = {answer: number // 2 for number, answer in enumerate(answers)}
    after = cache(lambda start: torch.tensor([chance.gauss(0, 1.5) for _ in range(4)]).softmax(0))

    def probability(answer):
        return math.prod(float(after(answer[:length])[token]) for length, token in enumerate(answer))

    shares = torch.zeros(max(spellings.values()) + 1, dtype=torch.float64)
    for answer, choice in spellings.items():
        shares[choice] += probability(answer)
        if shorter := [each for each in answers if each != answer and answer[: len(each)] == each]:
            shares[spellings[max(shorter, key=len)]] -= probability(answer)

    def search(tolerance):
        def next_logits(steps):
            return torch.stack([after(start) for _, start in steps]).log()

        return choice_probabilities(next_logits, [[0]], spellings, tolerance, 1)[0]

    assert search(None).argmax() == shares.argmax()
    assert search(0.01) == pytest.approx((shares / shares.sum()).tolist(), abs=0.01)


def test_the_text_alone_takes_fewer_tokens_than_its_score():
    loaded, counts = chat_model(), []
    choices = [f"{first}{second} mat" for first in "abcd" for second in "abcd"] + ["y"]
    for text_only in (True, False):
        with tokens_read(loaded[1]) as read:
            ask(loaded, ["cat"], choices=choices, chat=True, text_only=text_only)
        counts.append(len(read))
    assert counts[0] < counts[1]


def test_the_spellings_of_a_choice_add_up_to_no_more_than_one():
    task, model = chat_model()
    chance = torch.Generator().manual_seed(0)

    def next_logits(steps):
        logits = torch.randn(len(steps), model.config.vocab_size, generator=chance)
        logits[:, task.token_ids(["b"])[0]] = -100
        return logits

    engine = SimpleNamespace(choose=lambda *asked: choice_probabilities(next_logits, *asked[:3], 8))
    request = Request(InferenceOptions(choices=["a", "b"], all_scores=True), texts=sentences(100))
    scores = [choice.probabilities[0] for choice in LocalBackend(task, engine).choose(request).values]
    assert 0.999 < min(scores) <= max(scores) <= 1


def test_unlikely_choices_are_not_computed_and_the_prompt_is_read_once():
    loaded, choices = chat_model(), ["y", *(f"{number} is a long answer" for number in range(76))]
    with tokens_read(loaded[1]) as read:
        (answer,) = ask(loaded, ["cat " * 40], choices=choices, chat=True)
    assert answer["text"] == "y"
    assert read.count(loaded[0].tokenizer.convert_tokens_to_ids("<user>")) == 1
    assert len(read) < sum(map(len, choices)) / 4


def test_choices_that_the_model_cannot_write_or_tell_apart_are_refused():
    with pytest.raises(PlanError, match="has 201 tokens, not 1 to 128"):
        ask(chat_model(), ["a"], choices=["x" * 200], chat=True)
    with pytest.raises(PlanError, match="cannot tell the choices 'É' and 'Ö' apart"):
        ask(as_pretrained(sl.Seq2Seq(), encoder_decoder()), ["a"], choices=["É", "Ö"])
