"""For spark.python.daemon.module: Spark's own daemon, which imports torch once its workers have needed it.

A session that only predicts never pays for that import. One that trains does not pay again each time Spark
has ended a worker that idled or raised.
"""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from contextlib import redirect_stdout
from functools import cache

from pyspark import daemon

from sparkloom_server.executor.preloading import is_torch_wanted, preload

_DAEMON_PID = os.getpid()
_MODULES = (
    "sparkloom_server.inference.work",
    "sparkloom_server.training.exchanges.gang",
    "sparkloom_server.training.exchanges.waves",
)


def _before_fork() -> None:
    if is_torch_wanted() and os.getpid() == _DAEMON_PID:
        _try_to_preload()


@cache
def _try_to_preload() -> None:
    """Only once, even if it fails."""
    try:
        with redirect_stdout(sys.stderr):
            for name in _MODULES:
                importlib.import_module(name)
            preload()
    except Exception:
        # The task that needs the missing package will name it.
        traceback.print_exc()


if __name__ == "__main__":
    os.register_at_fork(before=_before_fork)
    daemon.manager()
