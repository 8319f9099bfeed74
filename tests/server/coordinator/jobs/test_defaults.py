"""The epochs, batch and learning rate of a job whose user left them out."""

from dataclasses import replace

import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom import plans
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.profile import JobProfile, WeightProfile, profile_job, profile_weights
from sparkloom_server.training.schedule import Schedule
from tests.topics import tiny_encoder, topic_rows

BERT = JobProfile(classes=4, weights=WeightProfile(width=768, magnitude=0.04, trained_share=1))


def resolved(examples=1000, workers=1, gang=True, profile=BERT, **options):
    plan = plans.train_message("some/model", {"task": sl.TextClassification(), **options})
    return resolve(plan.options, workers, examples, gang, profile=profile)


def lr_of(weights=None, **changes):
    profile = replace(BERT, weights=replace(BERT.weights, **weights or {}), **changes)
    return resolved(profile=profile).settings.optimizer.adamw.lr


def test_the_learning_rate_follows_the_model_and_the_method():
    assert 2e-5 <= lr_of() <= 6e-5
    assert lr_of({"width": 8192}) < lr_of() < lr_of({"width": 128}) < lr_of({"width": 2}) <= 3e-3
    assert lr_of({"magnitude": 0.4}) == pytest.approx(10 * lr_of())
    assert lr_of(lora=True) == lr_of(from_scratch=True) == lr_of({"trained_share": 0.01})
    assert lr_of(lora=True) == pytest.approx(10 * lr_of())


def test_a_tagger_takes_twice_the_steps_at_half_the_rate():
    usual, tagger = (
        resolved(900, profile=replace(BERT, tags_tokens=tags)).settings for tags in (False, True)
    )
    assert tagger.epochs == 2 * usual.epochs
    assert lr_of(tags_tokens=True) == pytest.approx(lr_of() / 2)


def test_weights_are_profiled_without_embedding_tables():
    model = transformers.AutoModel.from_pretrained(tiny_encoder(vocab_size=5000))
    model.embeddings.requires_grad_(False)
    assert profile_weights(model) == WeightProfile(32, pytest.approx(0.05, rel=0.1), 1)
    model.encoder.requires_grad_(False)
    assert profile_weights(model).trained_share < 0.2
    assert profile_weights(torch.nn.LayerNorm(3)) is None


def test_fewer_examples_a_class_get_more_epochs_and_smaller_batches():
    small, usual, large = (resolved(examples).settings for examples in (100, 1000, 10**6))
    assert small.epochs > usual.epochs > large.epochs == 3
    assert (small.batch_size, usual.batch_size) == (16, 32)
    assert resolved(profile=replace(BERT, classes=77)).settings.epochs > usual.epochs
    assert resolved(profile=replace(BERT, from_scratch=True)).settings.epochs > usual.epochs


@pytest.mark.parametrize("examples", [1, 1000, 50_000])
def test_a_class_for_each_row_does_not_make_a_job_endless(examples):
    settings = resolved(examples, profile=replace(BERT, classes=examples)).settings
    assert Schedule(settings, examples).total_steps <= 5000


@pytest.mark.parametrize(
    "options", [{"optimizer": sl.AdamW()}, {"weight_decay": 0.1}, {"training_arguments": {"adam_beta1": 0.8}}]
)
def test_an_optimizer_without_a_learning_rate_gets_the_chosen_one(options):
    narrow = replace(BERT, weights=replace(BERT.weights, width=128))
    assert resolved(profile=narrow, **options).settings.optimizer.adamw.lr == lr_of({"width": 128})


def test_values_that_equal_trainers_defaults_still_count_as_given():
    given = {
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "warmup_steps": 0,
    }
    plan = resolved(100, profile=replace(BERT, lora=True), training_arguments=given)
    settings = plan.settings
    assert (settings.optimizer.adamw.lr, settings.epochs, settings.batch_size) == (5e-5, 3, 8)
    assert settings.warmup_steps == 0
    assert not [note for note in plan.notes if note.startswith("Chose")]


def test_a_job_with_a_strategy_and_a_learning_rate_warms_up_too():
    assert resolved(strategy=sl.FedAvg(), learning_rate=2e-4).settings.warmup_steps == 0.1


@pytest.mark.parametrize("options", [{"max_steps": 1}, {"examples": 5, "epochs": 1}])
def test_a_job_of_one_step_takes_it_at_the_full_rate(options):
    assert Schedule(resolved(**options).settings, options.get("examples", 1000)).lr_factor(0) == 1


@pytest.mark.parametrize("gang", [True, False])
@pytest.mark.parametrize("workers", [2, 8, 12, 17, 64])
def test_no_number_of_workers_leaves_an_embedding_model_fewer_negatives(workers, gang):
    profile = replace(BERT, classes=0, in_batch_negatives=True, usual_epochs=3)
    plan = resolved(10_000, workers, gang, profile)
    assert plan.interleaved and plan.settings.global_batch_size >= 32
    assert resolved(10_000, workers, gang, replace(profile, own_loss=True)).settings.batch_size == 32


def test_rows_with_hard_negatives_get_random_batches():
    def groups(task, **options):
        spec = ModelSpec(plans.train_message("some/model", {"task": task}).task, {})
        return resolved(profile=profile_job(spec), **options).settings.group_by_length

    assert groups(sl.Embedding()) and groups(sl.Embedding(mine_negatives=2), group_by_length=True)
    assert not groups(sl.Embedding(mine_negatives=2)) and not groups(sl.Embedding(negative="wrong"))


def test_a_short_embedding_job_in_waves_makes_up_for_its_small_batches_with_the_learning_rate():
    profile = replace(BERT, classes=0, in_batch_negatives=True, usual_epochs=3)

    def scaling(gang=False, **options):
        return resolved(10_000, 8, gang, profile, **options).settings.lr_scaling

    assert scaling(epochs=1) == "sqrt"
    assert scaling(epochs=4) == scaling(epochs=1, lr_scaling="none") == scaling(True, epochs=1) == "none"


def test_a_large_batch_gets_no_warning_while_it_leaves_enough_steps():
    assert not resolved(5600, workers=2, batch_size=32, epochs=2).warnings
    assert resolved(1000, workers=2, batch_size=32, epochs=2).warnings


def test_a_job_with_no_option_learns_and_says_what_it_chose(loom):
    job = loom.train(tiny_encoder().as_uri(), topic_rows(120), task=sl.TextClassification())
    model = job.wait(timeout=300, progress=False)
    assert model.evaluate(topic_rows(60, seed=1))["accuracy"] > 0.95
    settings, notes = job.settings, "\n".join(job.notes)
    assert f"Chose {settings['epochs']:g} epochs: there are 120 example(s) of 3 classes." in notes
    assert f"Chose a batch of {settings['batch_size']}, for {job.info()['step']} step(s): " in notes
    assert f"Chose a learning rate of {settings['optimizer']['adamw']['lr']:g}: the model's layers" in notes
    assert job.info()["warnings"] == []
