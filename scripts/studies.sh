#!/usr/bin/env bash
# Sets up the environment and runs one study, as in `scripts/studies.sh physics coverage`.
# With no arguments it runs every study that needs no outside data, which takes many hours.
source "$(dirname "$0")/environment.sh"
if (($#)); then
    exec python -m "scripts.studies.$1" "${@:2}"
fi
for study in $(grep -l '"__main__"' scripts/studies/*.py); do
    python -m "scripts.studies.$(basename "$study" .py)"
done
