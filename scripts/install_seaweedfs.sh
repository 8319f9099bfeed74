#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server that the tests start, from conda-forge into .venv-seaweedfs.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -x .venv-seaweedfs/bin/weed ] || command -v weed >/dev/null; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "The S3 tests will be skipped. To run them, install micromamba, or put SeaweedFS's weed on PATH." >&2
    exit 0
fi
micromamba create --quiet --yes --prefix "$PWD/.venv-seaweedfs" --override-channels --channel conda-forge seaweedfs
