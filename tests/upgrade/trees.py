"""Running another commit's Sparkloom with this environment's libraries."""

import io
import os
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

WORKING_TREE = Path(__file__).parents[2]
FIRST_RELEASE = "d6afbc753eca7146268e2bbf3a19461d1bb0ddaf"
LAST_RELEASE = "c5bdafb90e4f1b9588da85c6ced29776459324e7"
_SOURCES = ("client", "protos", "server_plugin")


@contextmanager
def unpacked(commit, paths=_SOURCES):
    """A temporary folder with that commit's source, or with other paths of it."""
    command = ["git", "archive", commit, *paths]
    archive = subprocess.run(command, cwd=WORKING_TREE, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory(prefix="sparkloom-commit-") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield Path(folder)


def python_path(tree, *others):
    """A PYTHONPATH that puts this tree ahead of the installed Sparkloom."""
    return os.pathsep.join(map(str, [*(tree / source for source in _SOURCES), *others]))
