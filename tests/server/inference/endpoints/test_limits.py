"""An endpoint's limits hold over all who call it, and what they spend is counted once."""

import asyncio
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

import sparkloom as sl
from sparkloom_server.config import Config, EndpointConfig
from sparkloom_server.coordinator.tenancy.receipts import Receipts
from sparkloom_server.inference.endpoints.gate import Gate
from sparkloom_server.inference.endpoints.shares import Share
from sparkloom_server.inference.metering.receipts import Meter, Receipt, Spent
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store
from tests.served import refusal
from tests.server.inference.backends.calling import predict

ROWS = [f"row {number}" for number in range(60)]


def from_tenants(model, count, rows=ROWS):
    """Each has a gate of its own, as another host would."""
    with ThreadPoolExecutor(count) as threads:
        return list(
            threads.map(lambda tenant: predict(replace(model, tenant=tenant), rows), "abcdefgh"[:count])
        )


def shares(store, limit, count):
    gates = [Gate(EndpointConfig(max_concurrent=limit)) for _ in range(count)]
    return gates, [Share(store, "claims", limit, gate) for gate in gates]


async def settled(gates, members, wanted, rounds=4):
    for _ in range(rounds):
        for member, calls in zip(members, wanted, strict=True):
            await member.adjust(calls)
    return [gate.granted for gate in gates]


@pytest.mark.parametrize(("limit", "callers"), [(8, 1), (7, 3), (2, 5)])
def test_calls_in_flight_reach_the_limit_and_never_pass_it(endpoint, served, tmp_path, limit, callers):
    served.seconds = 0.2 * limit / 8
    found = from_tenants(endpoint(max_concurrent=limit), callers, ROWS[: 40 // callers])
    assert all(map(all, found)) and served.most_in_flight == limit
    assert not list(tmp_path.glob("claims/*/*"))


@pytest.mark.parametrize("seed", range(5))
def test_claims_made_at_once_never_add_up_to_more_than_the_limit(tmp_path, seed):
    draw = random.Random(seed)
    gates, members = shares(Store(str(tmp_path)), limit := draw.choice([1, 5, 64]), 6)
    totals = []

    async def live(member):
        for _ in range(40):
            await (member.give_back() if draw.random() < 0.2 else member.adjust(draw.choice([0, 1, 3, 99])))
            totals.append(sum(gate.granted for gate in gates))

    async def all_live():
        await asyncio.gather(*map(live, members))

    asyncio.run(all_live())
    assert limit / 2 < max(totals) <= limit


def test_what_one_does_not_want_goes_to_the_others(tmp_path):
    gates, members = shares(Store(str(tmp_path)), 64, 3)
    assert asyncio.run(settled(gates, members, [99, 99, 99])) == [22, 21, 21]
    assert asyncio.run(settled(gates, members, [2, 99, 99])) == [2, 31, 31]
    assert asyncio.run(settled(gates, members, [0, 0, 99])) == [0, 0, 64]


def test_a_dead_workers_claim_lapses(tmp_path):
    gates, (dead, living) = shares(Store(str(tmp_path)), 8, 2)
    asyncio.run(dead.adjust(8))
    [claim] = tmp_path.glob("claims/*")
    assert asyncio.run(settled(gates[1:], [living], [8])) == [0]
    os.utime(claim, (claim.stat().st_mtime - 7,) * 2)
    assert asyncio.run(settled(gates[1:], [living], [8])) == [8]


def test_calls_a_minute_are_bounded_over_all_callers(endpoint, served):
    from_tenants(endpoint(requests_per_minute=3000), 3, ROWS[:25])
    starts = [call.began for call in served.calls]
    # 50 a second, and what each caller may have saved up.
    assert len(starts) == 75 and len(starts) <= 50 * (max(starts) - min(starts)) + 5 + 3


def test_a_429_slows_the_calls_down(endpoint, served):
    served.reset(0.02, lambda call: call.in_flight > 4 and refusal(429))
    rows = [f"row {number}" for number in range(200)]
    assert all(predict(endpoint(max_concurrent=64), rows))
    late = served.calls[len(served.calls) // 2 :]
    assert (
        max(call.in_flight for call in late) <= 8 and sum(call.status == 429 for call in late) < len(late) / 3
    )


@pytest.mark.parametrize("header", [{"retry_after": 0.5}, {"retry_after_ms": 500}])
def test_no_call_starts_before_retry_after(endpoint, served, header):
    served.answer = lambda call: len(served.calls) == 1 and refusal(429, **header)
    assert all(predict(endpoint(max_concurrent=1), ROWS[:3]))
    assert served.calls[1].began - served.calls[0].began >= 0.5


def test_receipts_count_once_whenever_they_are_added_up(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    receipts = Receipts(store, owner_folder("ada"), lambda job: job == "kept")
    meters = [Meter(store, "ada", Spent(), partial(Receipt, "big", job)) for job in ("kept", "deleted", "")]
    for step in range(1, 5):
        for meter in meters:
            meter.total += Spent(1, 10, 2)
            meter._saved_at = 0
            meter.save(is_final=step % 2 == 0)
        if step == 2:
            with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
                crash.setattr(store, "delete", lambda path: 1 / 0)
                receipts.collect()
        assert receipts.collect().by_endpoint()[None] == {"big": Spent(3 * step, 30 * step, 6 * step)}
        assert receipts.of_job("kept").tokens == 12 * step
    assert not list(tmp_path.glob("owners/*/receipts/*")) and len(receipts.collect().receipts) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("url", "https://me:hunter2@host/v1"),
        ("url", "https://host/v1?key=hunter2"),
        ("url", "host/hunter2"),
        ("keyVariable", "sk-hunter2"),
        ("key", "hunter2"),
        ("extraBody", "[hunter2"),
        ("maxConcurrent", "0"),
        ("kind", "vision"),
        ("model", ""),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(name, value):
    settings = {"url": "https://host:8000/v1", "model": "org/llama", name: value}
    with pytest.raises(sl.SetupError, match=f"spark.sparkloom.endpoint.big.{name}") as raised:
        Config.from_spark({f"spark.sparkloom.endpoint.big.{key}": each for key, each in settings.items()})
    assert "hunter2" not in str(raised.value)
