# Sourced by quickstart.sh and test.sh: make .venv if need be, install into it, and activate it.
# Usage: source scripts/setup.sh EXTRAS, where EXTRAS is "" or like "[dev]".
search_r1_root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="$search_r1_root/.venv"
tested_torch=2.13.0

if [[ ! -x "$venv/bin/python" ]]; then
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: Search-R1 needs Python 3.11 or newer. Name one: PYTHON=python3.12 bash $0" >&2
        exit 2
    fi
    "${PYTHON:-python3}" -m venv "$venv"
fi
export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1

install_torch() {
    # On Linux, torch's default build brings several GB of CUDA libraries, which only a GPU can use.
    if [[ "$(uname)" != Linux ]] || nvidia-smi -L >/dev/null 2>&1; then
        python -m pip install --quiet "torch==$tested_torch"
    elif ! python -m pip install --quiet "torch==$tested_torch+cpu" 2>/dev/null; then
        python -m pip install --quiet uv  # it knows where PyTorch publishes its CPU build
        python -m uv pip install --quiet --torch-backend cpu "torch==$tested_torch"
    fi
}

installed="$venv/.installed${1//[^a-z]/}"
if [[ ! "$installed" -nt "$search_r1_root/pyproject.toml" ]]; then
    echo "Installing into $venv" >&2
    python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' || install_torch
    python -m pip install --quiet --editable "$search_r1_root$1"
    touch "$installed"
fi
