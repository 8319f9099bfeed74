#!/usr/bin/env bash
# Installs Chromium for the console's tests, where that needs no password.
set -euo pipefail

has_chromium() { command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null
has_chromium && exit 0

line="apt-get update -q && apt-get install -qy --no-install-recommends chromium fonts-dejavu-core"
if command -v apt-get >/dev/null; then
  if [ "$(id -u)" = 0 ]; then
    sh -c "$line"
  elif sudo -n true 2>/dev/null; then
    sudo -n sh -c "$line"
  fi
fi
has_chromium || echo "The console's tests will skip. To run them, install Chromium: sudo sh -c '$line'" >&2
