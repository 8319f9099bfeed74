"""The upstream's Python daemon. Each session gets one, so a test changes its executors without a restart."""

import json
import os
import runpy
import sys
from pathlib import Path

# Names a JSON file, with the variables that new daemons set and the packages that they lack.
CHANGES = "SPARKLOOM_TEST_DAEMON_CHANGES"

if __name__ == "__main__":
    changes = json.loads(Path(os.environ[CHANGES]).read_text())
    os.environ.update(changes.get("env", {}))
    sys.modules.update(dict.fromkeys(lacking := changes.get("lacking", [])))
    runpy.run_module("pyspark.daemon" if lacking else "sparkloom_server.executor.daemon", run_name="__main__")
