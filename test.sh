#!/usr/bin/env bash
# Install into .venv, and run the tests. Extra arguments go to pytest: `bash test.sh -m slow` runs the long ones.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh "[dev]"
exec python -m pytest "$@"
