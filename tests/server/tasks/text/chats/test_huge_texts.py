"""A language model's huge text costs only the part that is read, and gives what the whole would."""

import pytest

import sparkloom as sl
from sparkloom.data.tables import as_arrow
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.tasks.text import causal_lm, shortening
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.server.tasks import by_hand
from tests.server.tasks.text.chats.templates import CUTS_ALL_REASONING, turns, using
from tests.server.tasks.text.test_preference_forms import CHATML, SPACED, folder_of, metaspace
from tests.server.tasks.text.text_models import sentences

HUGE = " ".join(sentences(8000)).replace("rome rome", "<|im_end|>")
CELL = [{"role": "user", "content": [{"type": "cell", "text": HUGE}, {"type": "text", "text": " yes"}]}]
PAIRS = {"prompt": "prompt", "completion": "completion", "max_length": 40}
CHATS, PREFERS = sl.CausalLM(messages="messages", max_length=40), sl.Preference(max_length=40)


@pytest.fixture
def both_ways(monkeypatch):
    """What `work` gives, which must be the same when texts are tokenized whole."""

    def run(task, work):
        kind, lengths = type(task.tokenizer), []
        encode = kind._encode_plus

        def record(self, text, *more, **options):
            lengths.extend(map(len, [text] if isinstance(text, str) else text))
            return encode(self, text, *more, **options)

        monkeypatch.setattr(kind, "_encode_plus", record)
        found = work()
        assert 0 < max(lengths) < len(HUGE) / 8
        assert sum(lengths) < len(HUGE)
        for module in (shortening, causal_lm):
            monkeypatch.setattr(module, "shortened", lambda tokenizer, texts, *_: texts)
        assert found == work()
        return found

    return run


@pytest.mark.parametrize(
    ("options", "template", "row"),
    [
        (sl.CausalLM(max_length=40), CHATML, {"text": HUGE}),
        (sl.CausalLM(**PAIRS), CHATML, {"prompt": HUGE, "completion": " yes"}),
        (sl.CausalLM(**PAIRS), CHATML, {"prompt": HUGE, "completion": HUGE}),
        (sl.CausalLM(**PAIRS), CHATML, {"prompt": CELL, "completion": HUGE}),
        (CHATS, SPACED, {"messages": turns(HUGE, "yes", "no", "cat")}),
        (CHATS, CHATML, {"messages": turns("no", "yes", HUGE, HUGE, "dog", "cat")}),
        (CHATS, CHATML, {"messages": turns(*sentences(4000))}),
        (CHATS, CUTS_ALL_REASONING, {"messages": turns("no", f"<think>{HUGE}</think>{HUGE}", "dog", "cat")}),
        (PREFERS, CHATML, {"prompt": HUGE, "chosen": HUGE, "rejected": " no"}),
        (PREFERS, CHATML, {"chosen": HUGE + " yes", "rejected": HUGE + " no"}),
        (PREFERS, SPACED, {"chosen": turns(HUGE, HUGE), "rejected": turns(HUGE, "no")}),
        (PREFERS, CHATML, {"prompt": CELL, "chosen": "yes", "rejected": "no"}),
    ],
    ids=range(12),
)
def test_training(both_ways, options, template, row):
    task, rows = by_hand.opened(options, folder_of(metaspace), using(template)), as_arrow([row])
    task.settle(rows.schema)
    found = both_ways(task, lambda: task.encode(rows))
    assert len(found.examples) >= 1
    assert found.counts["truncated_rows"] == 1


class Recorder:
    def generate(self, prompts, *_):
        self.prompts = prompts.ids
        return [[{"text": "", "finish_reason": "stop"}]]


@pytest.mark.parametrize("prompt", [HUGE, turns(HUGE), turns("no", HUGE, "yes")], ids=range(3))
def test_a_prompt_keeps_its_first_token_and_its_end(both_ways, prompt):
    task, engine = by_hand.opened(sl.CausalLM(), folder_of(metaspace), using(SPACED)), Recorder()
    predictor = task.predictor(InferenceOptions(max_new_tokens=12))

    def ask():
        answers = predictor.answers(LocalBackend(task, engine), as_arrow({"text": [prompt]}))
        return answers.truncated, engine.prompts

    [cut], [ids] = both_ways(task, ask)
    assert (cut, len(ids), ids[0]) == (True, 500, task.tokenizer.bos_token_id)
