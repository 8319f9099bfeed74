#!/usr/bin/env bash
# Unpacks promtool, which tests the alert rules, from Debian's package into .venv-promtool.
# Installing that package would also start a Prometheus server, and conda-forge's has no promtool.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -x .venv-promtool/usr/bin/promtool ] || command -v promtool >/dev/null; then
    exit 0
fi
mkdir -p .venv-promtool
cd .venv-promtool

# It has had a package of its own since Debian 13.
download() { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus 2>/dev/null; }

if download || { [ "$(id -u)" = 0 ] && apt-get update -qq && download; }; then
    dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
    rm ./*.deb
else
    echo "The tests of the alert rules will be skipped. To run them, put promtool on PATH." >&2
fi
