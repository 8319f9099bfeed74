#!/usr/bin/env bash
# Writes the Python for the .proto files into the given folder (default: beside them).
# The generator is the one for the oldest protobuf allowed, since newer runtimes accept older code only.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
out=${1:-$here}
mkdir -p "$out/sparkloom_protos/v1"
"$here/../.venv-oldest/bin/python" -m grpc_tools.protoc -I "$here" \
  --python_out="$out" --pyi_out="$out" "$here"/sparkloom_protos/v1/*.proto
