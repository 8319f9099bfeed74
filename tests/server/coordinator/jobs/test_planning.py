"""What the server fills in, and what it leaves alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkloom as sl
from sparkloom import plans
from sparkloom.options.messages import as_dict
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

PLAIN = JobProfile()


def options_of(**options):
    return plans.train_message("some/model", {"task": sl.TextClassification(), **options}).options


def resolved(workers, *, examples=10_000, gang=True, trained_values=0, profile=PLAIN, **options):
    return resolve(options_of(**options), workers, examples, gang, trained_values, profile)


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_a_gang_shares_one_workers_batch(workers):
    plan = resolved(workers)
    assert (plan.settings.strategy.WhichOneof("kind"), plan.settings.global_batch_size) == ("allreduce", 32)
    assert plan.notes and not plan.warnings


def test_waves_take_local_steps_with_momentum_outside_only():
    chosen = resolved(8, gang=False).settings
    assert chosen.strategy.diloco.sync_every >= 8
    assert (
        chosen.strategy.diloco.outer_momentum
        > resolved(2, gang=False).settings.strategy.diloco.outer_momentum
    )
    assert chosen.optimizer.adamw.betas[0] == 0


def test_a_job_of_few_rounds_keeps_its_momentum_inside():
    chosen = resolved(8, examples=1000, epochs=3, gang=False).settings
    assert (chosen.strategy.diloco.outer_momentum, chosen.optimizer.adamw.betas[0]) == (0, 0.9)


def test_plenty_of_steps_allow_full_batches_and_spare_a_large_model_the_exchange():
    chosen = resolved(8, examples=1_000_000).settings
    assert (chosen.batch_size, chosen.lr_scaling) == (32, "sqrt")
    assert resolved(8, examples=1_000_000, trained_values=10**9).settings.strategy.HasField("diloco")


def test_too_few_steps_or_rounds_get_a_warning_with_a_better_choice():
    steps, rounds = resolved(8, batch_size=32, strategy=sl.FedAvg(sync_every="epoch")).warnings
    assert "120 optimizer step(s)" in steps and "batch_size=4" in steps
    assert "only 3 time(s)" in rounds and "sync_every=6" in rounds
    assert not resolved(1, strategy=sl.FedAvg(sync_every="epoch")).warnings


@pytest.mark.parametrize(("strategy", "gang"), [(sl.AllReduce(), True), (sl.DiLoCo(), False)])
@pytest.mark.parametrize("examples", [100, 10_000, 1_000_000])
@pytest.mark.parametrize("workers", [2, 8])
def test_naming_the_servers_own_strategy_changes_nothing(strategy, gang, examples, workers):
    options = {"examples": examples, "gang": gang, "learning_rate": 1e-3}
    assert resolved(workers, strategy=strategy, **options).settings == resolved(workers, **options).settings


@pytest.mark.parametrize("strategy", [sl.FedAvg(), sl.DiLoCo(), sl.FedAdam()])
@pytest.mark.parametrize("workers", [2, 8, 64])
@pytest.mark.parametrize("steps", [1, 30, 170, 5000])
def test_a_named_strategy_gets_enough_rounds_and_a_note_on_each_choice(strategy, workers, steps):
    plan = resolved(workers, strategy=strategy, max_steps=steps)
    [(kind, chosen)] = as_dict(plan.settings)["strategy"].items()
    assert kind == type(strategy).__name__.lower()
    assert 1 <= chosen["sync_every"] <= max(1, steps // 20) and not plan.warnings
    assert all(f"{name}=" in " ".join(plan.notes) for name in chosen.keys() - {"compression"})
    assert set(chosen) == set(vars(strategy))


def test_only_rounds_that_the_user_set_are_each_validated():
    assert resolved(2, strategy=sl.FedAvg()).settings.eval_steps == 313
    assert not resolved(2, strategy=sl.FedAvg(sync_every=50)).settings.eval_steps


def fedavg(workers=8, strategy=None, **options):
    options = {"max_steps": 1200, "profile": JobProfile(classes=77), **options}
    chosen = resolved(workers, strategy=strategy or sl.FedAvg(), **options).settings
    return chosen.strategy.fedavg.lr_factor, chosen.strategy.fedavg.sync_every, chosen.warmup_steps


def test_fedavg_raises_the_rate_in_a_long_job_with_shorter_rounds_and_a_longer_warm_up():
    assert fedavg() == (4.76, 4, 0.476)
    assert fedavg(workers=64) == (5, 4, 0.5)
    assert fedavg(workers=2) == (1.68, 8, 0.168)
    assert fedavg(max_steps=200) == (1, 8, 0.1)
    assert fedavg(workers=1) == (1, 0, 0.1)
    assert fedavg(strategy=sl.FedAvg(lr_factor=5), max_steps=200) == (5, 4, 0.5)


@pytest.mark.parametrize(
    "profile", [PLAIN, JobProfile(generates_text=True), JobProfile(classes=9, tags_tokens=True)]
)
def test_shared_batches_get_a_small_gain_unless_each_example_has_one_class(profile):
    def momentum(**options):
        chosen = resolved(8, gang=False, max_steps=1200, profile=profile, **options).settings
        return chosen.strategy.diloco.outer_momentum

    assert fedavg(profile=profile) == (1.68, 8, 0.168)
    assert (momentum(), momentum(batch_size=32)) == (0.405, 0.79)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": sl.FedAvg(sync_every="epoch")},
        {"strategy": sl.FedAvg(sync_every=100), "max_steps": 100_000},
        {"warmup_steps": 0},
        {"lr_scheduler_type": "constant"},
        {"lr_scaling": "none"},
        {"optimizer": sl.SGD()},
        {"profile": JobProfile(classes=77, own_optimizer=True)},
    ],
)
def test_fedavg_keeps_the_rate_where_a_higher_one_does_not_suit_the_users_values(options):
    assert fedavg(**options)[0] == 1


def test_the_schedule_multiplies_the_rate_by_fedavgs_factor():
    chosen = resolved(8, strategy=sl.FedAvg(lr_factor=3), lr_scaling="linear", warmup_steps=0).settings
    assert Schedule(chosen, 10_000).lr_factor(0) == 24


@pytest.mark.parametrize(
    "strategy",
    [
        *(sl.DiLoCo(), sl.DiLoCo(outer_lr=0.7), sl.DiLoCo(outer_momentum=0.9)),
        *(sl.FedAdam(), sl.FedAdam(outer_lr=0.01), sl.FedAdam(tau=0.1), sl.FedAdam(betas=(0.5, 0.9))),
    ],
)
def test_an_outer_step_has_the_same_gain_whichever_values_the_user_gave(strategy):
    options = {"max_steps": 1200, "learning_rate": 1e-4, "profile": JobProfile(classes=77)}
    chosen = resolved(8, strategy=strategy, **options).settings
    outer, state, change = strategy_for(chosen.strategy), {}, torch.tensor([1e-4])
    *_, step = (outer.outer_step(change, state) for _ in range(40))
    assert (step / change).item() == pytest.approx(8**0.75, rel=0.25)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[name], value) for name, value in part.items())
    return part == [] or whole == part


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    workers=st.sampled_from([1, 2, 8, 64]),
    examples=st.integers(1, 10**7),
    gang=st.booleans(),
    profile=st.builds(
        JobProfile, lora=st.booleans(), classes=st.integers(0, 99), in_batch_negatives=st.booleans()
    ),
    options=st.fixed_dictionaries(
        {},
        optional={
            "epochs": st.sampled_from([0.5, 3]),
            "lr_scheduler_type": st.sampled_from(["linear", "cosine"]),
            "batch_size": st.integers(1, 256),
            "warmup_steps": st.sampled_from([0, 0.2, 50]),
            "lr_scaling": st.sampled_from(["none", "linear", "sqrt"]),
            "max_grad_norm": st.sampled_from([0, 0.5]),
            "shuffle": st.booleans(),
            "optimizer": st.sampled_from(
                [sl.AdamW(betas=(0.8, 0.9)), sl.Adam(lr=5e-5), sl.SGD(lr=0.1), sl.Adafactor()]
            ),
            "strategy": st.sampled_from(
                [
                    sl.FedAvg(sync_every="epoch"),
                    sl.FedAvg(lr_factor=0.5),
                    sl.DiLoCo(outer_momentum=0),
                    sl.DiLoCo(outer_lr=9),
                    sl.FedAdam(),
                    sl.FedAdam(betas=(0, 0.5), tau=1e-9),
                    sl.AllReduce(),
                ]
            ),
        },
    ),
)
def test_no_value_that_the_user_gave_is_changed(workers, examples, gang, profile, options):
    chosen = resolved(workers, examples=examples, gang=gang, profile=profile, **options).settings
    assert holds(as_dict(chosen), as_dict(options_of(**options)))
    assert chosen.batch_size >= 1
