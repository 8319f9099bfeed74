"""A gang's workers unpickle only what one of them has sent."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from sparkloom_protos.errors import UnreachableError
from sparkloom_server.executor.channel import Channel
from sparkloom_server.store.store import Store
from sparkloom_server.training import gathering
from sparkloom_server.training.exchanges.process_group import join_group
from tests.devices import forking


def gather_and_then_lose_the_key(folder, rank):
    with join_group(Channel(Store(folder), "stage", rank, 1), 2, "127.0.0.1", torch.device("cpu")) as group:
        assert group.gather("long" * 99 * rank) == ["", "long" * 99]
        if rank:
            gathering.sign_with(b"a guess")
        with pytest.raises(UnreachableError, match="outside its gang"):
            group.gather(rank)


def test_a_peer_without_the_key_from_the_store_is_not_listened_to(tmp_path):
    with ProcessPoolExecutor(2, forking.context) as pool:
        list(pool.map(gather_and_then_lose_the_key, [str(tmp_path)] * 2, range(2), timeout=120))
