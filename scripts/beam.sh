#!/usr/bin/env bash
# Sets up the environment and runs the beam study.
source "$(dirname "$0")/environment.sh"
python -m gpcalib.problems "$@"
