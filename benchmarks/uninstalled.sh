#!/bin/sh
# Runs a command against this checkout without installing it, for a GPU machine that is offline.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
path=$(mktemp -d)
trap 'rm -r "$path"' EXIT
mkdir "$path/lorafleet"
for folder in cluster kernels registry replicas; do ln -s "$root/$folder" "$path/lorafleet/$folder"; done
PYTHONPATH=$path${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 "$@"
