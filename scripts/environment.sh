# Sourced by beam.sh and test.sh: makes .venv if need be, and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cmp -s setup.cfg .venv/installed.cfg; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet torch==2.13.0 --editable ".[dev]"
    cp setup.cfg .venv/installed.cfg
fi
source .venv/bin/activate
