#!/usr/bin/env bash
# Runs the main job, each kind of inference, a recovery and confinement on each Spark, or on the versions given.
set -euo pipefail
cd "$(dirname "$0")/.."
versions=(4.0.5 4.1.4 4.2.1 4.3.0)
jobs=(
  tests/server/test_main_job.py
  tests/server/test_spark_versions.py
  tests/server/coordinator/api/test_operators.py
  tests/client/test_model.py
  tests/client/test_mistakes.py
  tests/client/search
  tests/server/coordinator/cascade/test_cascades.py
  tests/server/inference/test_bad_rows.py
  tests/server/inference/metering/test_counting.py
  tests/server/tasks/text/test_text_tasks.py
  tests/server/tasks/vision/test_image_tasks.py
  tests/server/tasks/custom/test_own_modules.py
  tests/server/coordinator/ingest/test_data_sources.py::test_a_stream_is_scored_as_it_comes
  tests/server/launch/test_newer_client.py
)
recovery=tests/faults/test_recovery.py::test_a_killed_worker_a_frozen_one_and_a_cancel
pytest=(.venv/bin/python -m pytest -q -n 2 --dist loadgroup)

for version in "${@:-${versions[@]}}"; do
  spark=$PWD/build/pyspark-$version
  [ -d "$spark" ] || .venv/bin/python -m pip install --quiet --no-deps --target "$spark" "pyspark==$version"
  (
    export PYTHONPATH=$spark${PYTHONPATH:+:$PYTHONPATH}
    echo "Spark $version, with the plugin"
    "${pytest[@]}" "${jobs[@]}" "$recovery" tests/server/coordinator/confinement
    if [[ $version == "${versions[0]}" || $version == "${versions[${#versions[@]} - 1]}" ]]; then
      echo "Spark $version, through the gateway"
      "${pytest[@]}" --gateway "${jobs[@]}" tests/server/gateway
    fi
  )
done
