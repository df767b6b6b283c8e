#!/usr/bin/env bash
# Install into .venv, and watch a small model learn to search. Extra arguments go to `search-r1 quickstart`.
set -euo pipefail
source "$(dirname "$0")/scripts/setup.sh" ""
search-r1 quickstart --out runs/quickstart "$@"
echo "(First run \`source $venv/bin/activate\`, once in each shell.)" >&2
