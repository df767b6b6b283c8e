import os

import pytest


@pytest.fixture(scope="session")
def vllm_python():
    if "VLLM_PYTHON" not in os.environ:
        pytest.fail("set VLLM_PYTHON to the python of an environment that has vLLM; see docs/scaling.md")
    return os.environ["VLLM_PYTHON"]
