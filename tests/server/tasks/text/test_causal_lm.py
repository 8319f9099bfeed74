import math

import pyarrow as pa
import pytest
import torch

from sparkloom import CausalLM
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.training_pb2 import ModelOptions
from tests.server.tasks.by_hand import (
    as_pretrained,
    encode,
    evaluate,
    fit,
    for_training,
    loss_of,
    predict,
    weight_of,
)
from tests.server.tasks.text.text_models import causal, roberta_bytes, sentences

END = "<|endoftext|>"
ROWS = pa.table({"text": sentences(12)})
PAIRS = CausalLM(prompt="prompt", completion="completion")
CHATS = CausalLM(messages="messages")


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def read_and_trained(options, folder=None, model_options=None, **columns):
    """Each example as text, whole and where it has labels."""
    rows = pa.table(columns)
    task = for_training(options, folder or causal(), rows, model_options)
    decode = task.tokenizer.decode
    return [
        (decode(row["input_ids"]), decode([label for label in row["labels"] if label != -100]))
        for row in encode(task, rows).examples.to_pylist()
    ]


# Granite scales its logits after the head, and Gemma 2 caps them.
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {}), ("granite", {"logits_scaling": 4.0}), ("gemma2", {"final_logit_softcapping": 0.5})],
)
def test_a_batch_has_the_loss_of_its_texts_alone(model_type, settings):
    task, model = as_pretrained(CausalLM(), causal(model_type, sliding_window=64, **settings))
    alone = [torch.tensor([task.tokenizer(text + END)["input_ids"]]) for text in ROWS["text"].to_pylist()]
    expected = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    batch = task.collate(encode(task, ROWS).examples, training=True)
    assert weight_of(task, batch) == sum(ids.numel() - 1 for ids in alone)
    torch.testing.assert_close(loss_of(task, model, batch), expected)
    perplexity = math.exp(expected.item() / weight_of(task, batch))
    assert evaluate(task, model, ROWS)["perplexity"] == pytest.approx(perplexity, rel=1e-4)


def test_accumulated_batches_of_unequal_lengths_give_the_same_gradient():
    task, model = as_pretrained(CausalLM(), causal())
    examples = encode(task, ROWS[:8]).examples

    def gradient(size):
        batches = [task.collate(examples.slice(start, size), training=True) for start in range(0, 8, size)]
        loss = sum(loss_of(task, model, batch) for batch in batches) / sum(
            weight_of(task, batch) for batch in batches
        )
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradient(2), gradient(8))


def test_only_the_completion_and_one_end_token_are_trained():
    found = read_and_trained(PAIRS, prompt=["ab", "", "ab"], completion=[" c", "d", f"e{END}"])
    assert found == [(f"ab c{END}", f" c{END}"), (f"{END}d{END}", f"d{END}"), (f"abe{END}", f"e{END}")]
    assert read_and_trained(CausalLM(append_eos=False), text=["ab"]) == [("ab", "ab")]


def test_a_long_prompt_loses_its_beginning_but_not_its_start_token():
    options = CausalLM(prompt="p", completion="c", max_length=8)
    found = read_and_trained(options, causal("llama", roberta_bytes), p=["abcdefghij"] * 2, c=["X", "X" * 9])
    assert found == [("<s>fghijX</s>", "X</s>"), ("<s>hijXXXX", "XXXX")]


def test_a_long_text_is_cut_and_counted_and_gets_no_false_end():
    task, _ = as_pretrained(CausalLM(), causal())
    encoded = encode(task, pa.table({"text": ["a" * 100_000, "", " \n"]}))
    assert task.tokenizer.decode(encoded.examples["input_ids"].to_pylist()) == ["a" * 64]
    assert encoded.counts == {"truncated_rows": 1, "skipped_rows": 2}


def test_packing_joins_texts_for_training_but_not_for_evaluation():
    options = CausalLM(packing=True, max_length=4)
    blocks = [read for read, _ in read_and_trained(options, text=["ab", "", "cdefgh"])]
    assert blocks == [f"ab{END}c", "defg", f"h{END}"]
    task, model = as_pretrained(options, causal())
    assert evaluate(task, model, ROWS[::-1], batch_size=2) == pytest.approx(evaluate(task, model, ROWS), 1e-5)


@pytest.mark.parametrize("kind", [None, pa.list_(pa.map_(pa.string(), pa.string()))], ids=["struct", "map"])
def test_only_the_assistants_turns_are_trained(kind):
    chats = pa.array([turns("a", "b", "c", "d"), turns("unanswered"), []], kind)
    assert read_and_trained(CHATS, messages=chats) == [
        (f"user: a{END}assistant: b{END}user: c{END}assistant: d{END}", f" b{END} d{END}")
    ]


def test_a_chat_as_the_prompt_is_not_trained():
    ((_, trained),) = read_and_trained(PAIRS, prompt=[turns("a", "b", "c")], completion=["d"])
    assert trained == f" d{END}"


def test_a_template_that_rewrites_earlier_turns_still_finds_them():
    template = (
        "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
        "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    options = ModelOptions(tokenizer_options=f'{{"chat_template": "{template}"}}')
    assert read_and_trained(CHATS, None, options, messages=[turns("a", "b", "c", "d")]) == [
        (f"user:a{END}assistant:(hm)b{END}", f"(hm)b{END}"),
        (f"user:a{END}assistant:b{END}user:c{END}assistant:(hm)d{END}", f"(hm)d{END}"),
    ]


@pytest.mark.parametrize(
    ("options", "columns", "error", "message"),
    [
        (CausalLM(text="a", prompt="b"), {"a": ["x"]}, PlanError, "only one form"),
        (CausalLM(messages="m", packing=True), {"m": [turns("a")]}, PlanError, "packing joins plain"),
        (CausalLM(), {"text": [turns("a")]}, DataError, "with messages="),
        (CausalLM(), {"text": [1]}, DataError, "not text"),
        (CHATS, {"messages": ["a"]}, DataError, "role and content"),
        (CHATS, {"messages": [[*turns("a"), None]]}, DataError, "no role"),
        (CausalLM(max_length=65), {"text": ["a"]}, PlanError, "at most 64"),
    ],
)
def test_columns_that_do_not_fit_are_refused(options, columns, error, message):
    with pytest.raises(error, match=message):
        read_and_trained(options, **columns)


def test_chats_need_a_template():
    with pytest.raises(PlanError, match="no chat template"):
        read_and_trained(CHATS, causal("llama", roberta_bytes), messages=[turns("a", "b")])


def test_it_learns_to_answer_and_to_stop_though_it_pads_with_its_end_token(tmp_path):
    rows = pa.table({"messages": [turns("cat", "yes"), turns("a dog", "no no")] * 8})
    task = for_training(CHATS, causal(), rows)
    model = task.load_model(for_training=True)
    assert task.tokenizer.pad_token == END
    fit(task, model, rows, steps=80, lr=1e-2)
    task.save_model(model, tmp_path)
    task.save_processor(tmp_path)

    task, model = as_pretrained(CHATS, tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    expected = [{"text": " yes", "finish_reason": "stop"}, {"text": " no no", "finish_reason": "stop"}]
    for prompts in (rows["messages"][:2], [turns("cat"), turns("a dog")], ["cat", "a dog"]):
        assert predict(task, model, pa.table({"messages": prompts})) == expected
    begun = pa.table({"messages": [turns("cat", "y")]})
    assert predict(task, model, begun, continue_final_message=True)[0]["text"] == "es"
