#!/usr/bin/env bash
# Runs the main job outside the checkout: a wheel's server on a local cluster, a git install's server on
# local[2], and against each a client without torch that was installed the other way, on another Python.
set -euo pipefail
usage="usage: check_installs.sh DATA_FOLDER OTHER_PYTHON"
data=$(cd "${1:?$usage}" && pwd)
other_python=${2:?$usage}
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"$root/.venv/bin/python" -m build --wheel --outdir . "$root" >/dev/null
wheel="file://$(echo "$scratch"/*.whl)"
git_url="git+file://localhost$root@$(git -C "$root" rev-parse HEAD)"
cp "$root/benchmarks/main_job.py" .
"$root/.venv/bin/python" -m venv server
"$other_python" -m venv client
server/bin/pip install -q -c "$root/constraints.txt" torch

check() {
  local server_source=$1 client_source=$2 master=$3
  server/bin/pip uninstall -qy sparkloom
  client/bin/pip uninstall -qy sparkloom
  server/bin/pip install -q -c "$root/constraints.txt" "sparkloom[server] @ $server_source"
  client/bin/pip install -q "sparkloom[client] @ $client_source"
  : >announcement
  server/bin/sparkloom serve --master "$master" --port 0 --store store >announcement &
  local server=$!
  until [ -s announcement ]; do kill -0 "$server"; sleep 1; done
  echo "server from $server_source on $master, client from $client_source"
  timeout 1500 client/bin/python main_job.py "$(awk '{print $NF}' announcement)" "$data"
  kill "$server"
  wait "$server"
}

check "$wheel" "$git_url" 'local-cluster[2,1,2048]'
check "$git_url" "$wheel" 'local[2]'
