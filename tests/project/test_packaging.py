import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import run_file

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a repository of its own, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "petastorm_repeat", folder / "petastorm_repeat", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def install(source, site):
    """Returns the contents of the package's files."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source)
    files = filter(Path.is_file, (site / "petastorm_repeat").rglob("*"))
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_an_install_from_git_or_a_wheel_runs_the_main_job_outside_the_checkout(wheel, repository, tmp_path):
    site = tmp_path / "site"
    assert install(f"git+{repository.as_uri()}", site) == install(wheel, tmp_path / "from_wheel")
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = run(sys.executable, "-c", "import petastorm_repeat as p; print(p.__file__)", **elsewhere)
    assert Path(found.strip()).parent == site / "petastorm_repeat"
    assert (site / "petastorm_repeat" / "py.typed").exists()
    result = run_file(shutil.copy(ROOT / "examples" / "train_digits.py", tmp_path), **elsewhere)
    assert result.returncode == 0, result.stderr
    assert "accuracy" in result.stdout.lower()


def test_a_plain_install_reads_images_with_no_framework(wheel, shared_data, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "plain")
    python, alone = (
        tmp_path / "plain" / "bin" / "python",
        {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}},
    )
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wheel, **alone)
    program = f"""
import importlib.util, petastorm_repeat
rows = list(petastorm_repeat.make_reader({str(shared_data / "petastorm-legacy" / "0.4.0")!r}))
print(len(rows), rows[0].image_png.shape, [importlib.util.find_spec(n) for n in ("pyspark", "tensorflow")])
"""
    assert run(python, "-c", program, **alone) == "100 (32, 16, 3) [None, None]\n"
