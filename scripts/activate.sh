# Sourced by the launch scripts: use the active Python environment, else this checkout's .venv.
search_r1_root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
if [[ -z "${VIRTUAL_ENV:-}" && "${CONDA_DEFAULT_ENV:-base}" == base && -x "$search_r1_root/.venv/bin/python" ]]; then
    export PATH="$search_r1_root/.venv/bin:$PATH"
fi
export PYTHONPATH="$search_r1_root${PYTHONPATH:+:$PYTHONPATH}"
