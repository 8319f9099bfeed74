#!/usr/bin/env bash
# Installs nginx for the test of deploy/nginx.conf, where that needs no password. Without it that test skips.
set -euo pipefail

PATH=$PATH:/usr/sbin
command -v nginx >/dev/null && exit 0

line="apt-get update -q && apt-get install -qy --no-install-recommends nginx-light openssl"
if command -v apt-get >/dev/null; then
  if [ "$(id -u)" = 0 ]; then
    sh -c "$line" || true
  elif sudo -n true 2>/dev/null; then
    sudo -n sh -c "$line" || true
  fi
fi
command -v nginx >/dev/null || echo "The TLS test will skip. To run it, install nginx: sudo sh -c '$line'" >&2
