import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkloom as sl
from sparkloom import plans
from sparkloom.sweeps import _choices
from sparkloom_protos import rules


def plan(**options):
    return plans.train_message("some/model", {"task": sl.TextClassification(), **options})


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(name=st.sampled_from(plans.TRAIN_OPTIONS), value=ANYTHING)
def test_any_value_gives_a_valid_plan_or_our_error(name, value):
    try:
        message = plan(**{name: value})
    except sl.PlanError as error:
        assert str(error)
    else:
        rules.check(type(message).FromString(message.SerializeToString()))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: plan(epochs=0), "epochs must be above 0"),
        (lambda: plan(workers=True), "workers must be a whole number"),
        (lambda: plan(validation=1), "between 0 and 1"),
        (lambda: plan(name="../up"), "name must be"),
        (lambda: plan(strategy="fedavg"), r"sl\.FedAvg\(\)"),
        (lambda: plan(learning_rate=1e-3, optimizer=sl.AdamW(lr=1e-4)), "not both"),
        (lambda: plan(bf16=True, precision="fp32"), "contradict"),
        (lambda: plan(bf16=False, precision="bf16"), "contradict"),
        (lambda: plan(bf16="no"), "bf16 must be True or False"),
        (lambda: plan(validation=float("nan")), "between 0 and 1"),
        (lambda: sl.AdamW(lr=float("nan")), "finite"),
        (lambda: sl.AdamW(2e-4), "by name"),
        (lambda: sl.FedAvg(sync_evry=3), "'sync_every'"),
        (lambda: sl.FedAvg(sync_every=0), '"epoch"'),
        (lambda: plans.model_source("./folder"), "loom.upload"),
    ],
)
def test_wrong_values_are_named(make, words):
    with pytest.raises(sl.PlanError, match=words):
        make()


def test_a_whole_training_arguments_file_is_accepted(tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path,
        learning_rate=3e-4,
        adam_beta2=0.95,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        warmup_steps=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="eval_f1",
    )
    (tmp_path / "arguments.json").write_text(json.dumps(arguments.to_dict()))
    options = plan(training_arguments=tmp_path / "arguments.json", seed=7).options
    assert (options.optimizer.adamw.lr, list(options.optimizer.adamw.betas)) == (3e-4, [0.9, 0.95])
    assert (options.epochs, options.batch_size, options.warmup_steps, options.seed) == (2, 4, 0.1, 7)
    assert (options.metric_for_best_model, options.HasField("max_steps")) == ("f1", False)
    assert plan(training_arguments=arguments, seed=7).options == options


@pytest.mark.parametrize(
    "fields", [{"fp16": True}, {"deepspeed": "zero3.json"}, {"optim": "lion_8bit"}, {"learning_rat": 1e-3}]
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(sl.PlanError, match=f"cannot honour {next(iter(fields))}="):
        plan(training_arguments=fields)


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"bf16": True}, "bf16"),
        ({"bf16": True, "precision": "auto"}, "bf16"),
        ({"bf16": True, "precision": "int4"}, "int4"),
        ({"bf16": False}, None),
        ({"training_arguments": {"bf16": True}}, "bf16"),
        ({"training_arguments": {"bf16": True}, "bf16": False}, None),
        ({"training_arguments": {"bf16": True}, "precision": "fp32"}, "fp32"),
        ({"training_arguments": {"bf16": False}, "precision": "bf16"}, "bf16"),
    ],
)
def test_bf16_is_a_spelling_of_a_precision(options, precision):
    assert plan(**options) == plan(precision=precision)


def test_a_random_search_is_seeded_and_repeats_no_point():
    grid = {"batch_size": [4, 8, 16], "epochs": [1, 2]}
    assert len({tuple(choice.values()) for choice in _choices(grid, 5, 0)}) == 5
    assert len(_choices(grid, None, 0)) == 6
    drawn = {"learning_rate": lambda chance: 10 ** chance.uniform(-5, -3)}
    assert _choices(drawn, 4, 1) == _choices(drawn, 4, 1) != _choices(drawn, 4, 2)
