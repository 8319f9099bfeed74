"""What the releases stored. Each has an owner of its own, so those of one format can share a store."""

import json
import tarfile
from pathlib import Path

from sparkloom_server.store.layout import owner_folder

FIRST, SECOND = owner_folder("fixture"), owner_folder("0.2.0")


def unpack_releases(folder, releases=("0.2.0", "v1")):
    """By default, those of format 1."""
    for release in releases:
        with tarfile.open(Path(__file__).with_name(f"store-{release}.tar.gz")) as archive:
            archive.extractall(folder, filter="data")
    return folder


def record_named(store, folder, name):
    """Its path and its JSON."""
    found = {f"{folder}/{each}": json.loads(store.read(f"{folder}/{each}")) for each in store.list(folder)}
    [(path, record)] = [each for each in found.items() if each[1]["name"] == name]
    return path, record
