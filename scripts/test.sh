#!/usr/bin/env bash
# Sets up the environment and runs the tests. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"
pytest -q -n auto --maxprocesses 4 "$@"
