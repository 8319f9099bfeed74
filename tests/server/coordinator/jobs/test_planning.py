"""What the server fills in, and what it leaves alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkloom as sl
from sparkloom import plans
from sparkloom.options.messages import as_dict
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.training.profile import JobProfile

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
    steps, rounds = resolved(8, batch_size=32, strategy=sl.FedAvg()).warnings
    assert "120 optimizer step(s)" in steps and "batch_size=4" in steps
    assert "only 3 time(s)" in rounds and "DiLoCo" in rounds
    assert not resolved(1, strategy=sl.FedAvg()).warnings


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
                [sl.FedAvg(sync_every="epoch"), sl.DiLoCo(outer_momentum=0), sl.FedAdam()]
            ),
        },
    ),
)
def test_no_value_that_the_user_gave_is_changed(workers, examples, gang, profile, options):
    chosen = resolved(workers, examples=examples, gang=gang, profile=profile, **options).settings
    assert holds(as_dict(chosen), as_dict(options_of(**options)))
    assert chosen.batch_size >= 1
