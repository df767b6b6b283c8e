"""The conda half of the retriever's environment: a solve can succeed and give libraries that do not load together."""

import os
import shutil
import subprocess

import pytest
import yaml

from support.serving import ROOT


@pytest.mark.slow
def test_its_faiss_loads_and_searches(tmp_path):
    if not (conda := shutil.which("micromamba") or shutil.which("conda")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba or conda")
    listed = yaml.safe_load((ROOT / "retrieval" / "environment.yml").read_text())["dependencies"]
    packages = [each for each in listed if isinstance(each, str)]
    flags = "--yes", "--quiet", "--prefix", tmp_path / "env", "--override-channels", "--channel", "conda-forge"
    subprocess.run([conda, "create", *flags, *packages], check=True)
    search = "import faiss, numpy; rows = numpy.eye(4, dtype='float32'); print(faiss.knn(rows[2:3], rows, 1)[1].item())"
    assert subprocess.check_output([tmp_path / "env" / "bin" / "python", "-I", "-c", search], text=True) == "2\n"
