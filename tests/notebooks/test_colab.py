"""The notebook and the script, in a new environment that can see this one's packages."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from PIL import Image

from tests.small_models import calibration, float_detector

__all__ = ["calibration", "float_detector"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Colab is Linux")

ROOT = Path(__file__).parents[2]
# Colab imports its own package at start-up. This one answers each upload with the next files.
COLAB = """
import shutil, sys, types
answers = iter({answers!r})
def upload():
    for path in next(answers):
        shutil.copy(path, ".")
sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that changes are tested before their commit."""
    folder = tmp_path_factory.mktemp("a repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", "colab_bootstrap.sh"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "cugemm", folder / "cugemm", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copytree(ROOT / "models", folder / "models")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    commit = (*author, "-c", "commit.gpgsign=false", "commit", "-m", "Test")
    for command in (("init",), ("add", "."), commit):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "outer.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    return folder / "bin/python"


@pytest.fixture
def execute(python, tmp_path, monkeypatch):
    """Runs the notebook on the CPU, with code after its parameters. Gives its text and pictures."""
    spec = tmp_path / "jupyter/kernels/new/kernel.json"
    spec.parent.mkdir(parents=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": command, "display_name": "new", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def execute(settings):
        notebook = nbformat.read(ROOT / "notebooks/colab.ipynb", 4)
        (cell,) = (each for each in notebook.cells if "parameters" in each.metadata.get("tags", ()))
        cell.source += f"\n{settings}"
        NotebookClient(notebook, kernel_name="new", timeout=600).execute(cwd=tmp_path)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        jpegs = filter(None, (output.get("data", {}).get("image/jpeg") for output in outputs))
        pictures = [Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in jpegs]
        return "".join(output.get("text", "") for output in outputs), pictures

    return execute


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in files}


def test_the_notebook_goes_from_uploads_to_a_labelled_photo(
    execute, python, repository, float_detector, calibration, tmp_path
):
    pictures = sorted(map(str, calibration.iterdir()))
    photo = shutil.copy(pictures[0], tmp_path / "my $(photo) {1}.png")
    answers = [[str(float_detector)], pictures[:3], [str(photo)]]
    text, shown = execute(f"REPOSITORY = {str(repository)!r}" + COLAB.format(answers=answers))
    for expected in ("auto runs", "Calibrated on 3 of 3", "match the reference", "GMAC/s"):
        assert expected in text
    assert "my $(photo) {1}.png: 120x90" in text and "synthetic" not in text
    assert [picture.size for picture in shown] == [(120, 90)]
    installed = {path.name for path in python.parents[1].glob("lib/*/site-packages/*")}
    assert "cugemm" in installed and not installed & {"numpy", "google", "cupy"}
    (package,) = python.parents[1].glob("lib/*/site-packages/cugemm")
    assert files_in(package) == files_in(repository / "cugemm")


def test_the_notebook_finds_a_synthetic_fire_when_it_is_given_nothing(execute, repository):
    text, shown = execute(f"REPOSITORY = {str(repository)!r}")
    assert "synthetic pictures" in text and "fire.fp16.int8.onnx" in text and "Verdict" in text
    assert re.search(r"^fire 0\.\d\d at ", text, re.MULTILINE)
    assert [picture.size for picture in shown] == [(800, 600)]


def test_the_notebook_asks_for_the_address(execute):
    with pytest.raises(CellExecutionError, match=r"ValueError.*Set REPOSITORY"):
        execute("")


@pytest.fixture
def bootstrap(tmp_path):
    """Runs the script with made-up packages and driver, and a pip that only prints its orders."""

    def write_program(name, text):
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)

    write_program(
        "python",
        '[[ $1 == - ]] && exec "$REAL_PYTHON" -S -\n[[ $2 == pip ]] || exit 0\n'
        'echo "${@: -1}" $(cat "${@: -2:1}")\n[[ ${@: -1} != tensorrt* ]]',
    )

    def run(*arguments, driver=None, packages=()):
        banner = f"echo '| NVIDIA-SMI 580.82  Driver Version: 580.82  CUDA Version: {driver} |'"
        write_program("nvidia-smi", banner if driver else "exit 9")
        for name, version in dict(packages).items():
            (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        environment = {"PYTHON": "python", "REAL_PYTHON": sys.executable, "PYTHONPATH": "."}
        environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        command = ["bash", ROOT / "colab_bootstrap.sh", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_the_script_holds_what_colab_has_and_survives_tensorrt(bootstrap):
    packages = {"cupy-cuda12x": "14.0.1", "numpy": "2.1.3", "protobuf": "5.29.6", "numba": "0.60"}
    ended = bootstrap("--tensorrt", driver="13.0", packages=packages)
    held = "cupy-cuda12x==14.0.1 numpy==2.1.3 protobuf==5.29.6"
    assert ended.stdout.splitlines() == [f"{ROOT}[plot] {held}", f"tensorrt-cu12>=10 {held}"]
    assert ended.returncode == 0 and "TensorRT did not install" in ended.stderr


@pytest.mark.parametrize(
    ("driver", "extras"), [(None, "plot"), ("12.4", "plot,cuda12"), ("13.2", "plot,cuda13")]
)
def test_the_script_clones_and_adds_the_cupy_that_suits_the_driver(
    bootstrap, repository, tmp_path, driver, extras
):
    for _ in range(2):
        ended = bootstrap(repository, "a b", driver=driver)
        assert (ended.returncode, ended.stdout) == (0, f"{tmp_path}/a b[{extras}]\n")


@pytest.mark.parametrize("argument", ["--fast", "no-such-repository"])
def test_the_script_stops_at_a_wrong_argument(bootstrap, argument):
    ended = bootstrap(argument)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.splitlines()[-1].startswith("Error: ")
