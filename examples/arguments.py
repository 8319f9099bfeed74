"""The command line that the examples share."""

import argparse
from pathlib import Path


def parse_arguments(description: str, *, data: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help=f"the folder with {data}")
    parser.add_argument("--remote", help="sc://host:port; by default SPARK_REMOTE, or a local server")
    return parser.parse_args()
