#!/usr/bin/env bash
# Installs Java 17 if it is missing and that needs no password; otherwise prints the line that does.
set -euo pipefail

has_java() {
  local version
  version=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.*version "\([0-9]*\).*/\1/p') || return 1
  [ "${version:-0}" -ge 17 ]
}

has_java && exit 0

as_root=sudo
if command -v apt-get >/dev/null; then
  line="apt-get update -q && apt-get install -qy default-jre-headless"
elif command -v dnf >/dev/null; then
  line="dnf install -y java-21-openjdk-headless"
elif command -v brew >/dev/null; then
  line="brew install --cask temurin@21" as_root=
else
  echo "Spark needs Java 17 or later. Install it from https://adoptium.net, and set JAVA_HOME." >&2
  exit 1
fi

if [ -z "$as_root" ] || [ "$(id -u)" = 0 ]; then
  sh -c "$line" || true
elif sudo -n true 2>/dev/null; then
  sudo -n sh -c "$line" || true
fi
has_java && exit 0
echo "Spark needs Java 17 or later${JAVA_HOME:+ in JAVA_HOME}. Install it: ${as_root:+sudo }sh -c '$line'" >&2
exit 1
