"""`requirements` on a node that has a bare `python3`, and reaches only a private index."""

import sys
import zipfile

import pytest

from tests.support.jobs import Node
from tests.support.wheels import Index, make_wheel

pytestmark = pytest.mark.slow

SHOW = "python -c 'import {0}; print({0}.VERSION)'"


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "a node")


@pytest.fixture
def index(tmp_path):
    index = Index(tmp_path / "index")
    index.add("tensors", "1.0")
    index.add("tensors", "2.0")
    index.add("trainer", "1.0", requires=["tensors"])
    yield index
    index.close()


def test_python_means_something_with_no_requirements(node):
    assert node.run("python -c 'print(6 * 7)'").lines == ["42"]


def test_a_file_is_installed_once_and_again_when_what_it_includes_changes(node, index):
    def run(pin):
        files = {
            "requirements.txt": f"--index-url {index.url}\n-r deps/base.txt\n",
            "deps/base.txt": f"trainer\ntensors=={pin}  # pinned\n",
        }
        index.requests.clear()
        script = f"trainer; {SHOW.format('tensors')}"
        return node.run(script, files, requirements=["requirements.txt"]).lines

    assert run("1.0")[-2:] == ["trainer 1.0", "1.0"] and index.requests
    assert run("1.0") == ["trainer 1.0", "1.0"] and not index.requests
    assert run("2.0")[-1] == "2.0"


def test_a_list_uses_pips_variables_and_a_failure_says_why(node, index):
    env = {"PIP_INDEX_URL": index.url}
    assert node.run("tensors", env=env, requirements=["tensors<2"]).lines[-1] == "tensors 1.0"
    failed = node.run("echo ran", env=env, requirements=["tensors==3"])
    assert failed.error.startswith("could not start: `requirements` could not be installed")
    assert "tensors==3" in failed.log and "ran\n" not in failed.log


def test_a_project_gives_its_dependencies_and_its_python_is_respected(node, index):
    def run(python):
        text = f'[project]\nname="own"\nversion="1"\nrequires-python="{python}"\n'
        files = {"pyproject.toml": f'{text}dependencies=["tensors<2"]'}
        env = {"UV_INDEX_URL": index.url}
        return node.run("tensors", files, env, requirements=["pyproject.toml"])

    assert run(">=3.9").lines[-1] == "tensors 1.0"
    assert "needs Python <3" in run("<3").error


def test_a_package_from_the_jobs_own_folder_is_never_another_jobs(node, tmp_path):
    for word in ("first", "second"):
        wheel = make_wheel(tmp_path / word, "own", "1.0", source=f"print({word!r})")
        files = {f"wheels/{wheel.name}": wheel.read_bytes()}
        ended = node.run("own", files, requirements=["--no-index", f"./wheels/{wheel.name}"])
        assert ended.lines[-2] == word


def test_what_one_job_adds_to_the_environment_does_not_reach_the_next(node, index, tmp_path):
    keys = {"env": {"UV_INDEX_URL": index.url}, "requirements": ["tensors"]}
    wheel = make_wheel(tmp_path, "stray", "1.0")
    add = f'python -m zipfile -e {wheel} "$VIRTUAL_ENV"/lib/*/site-packages; {SHOW.format("stray")}'
    assert node.run(add, **keys).lines[-1] == "1.0"
    assert "No module named 'stray'" in node.run(SHOW.format("stray"), **keys).log


@pytest.mark.parametrize("wrapped", [False, True], ids=["pod", "slurm container"])
def test_an_images_own_packages_stay_and_are_not_fetched_again(node, index, tmp_path, wrapped):
    # As an image's PyTorch is: a build that no index has, with a command that runs the job's code.
    [packages] = node.use_python(sys.executable).glob("lib/*/site-packages")
    launcher = "def main(): import trainer; print(VERSION, trainer.VERSION)"
    zipfile.ZipFile(make_wheel(tmp_path, "tensors", "1.5+gpu", source=launcher)).extractall(
        packages
    )
    keys = {"env": {"UV_INDEX_URL": index.url}, "in_an_image": True}
    keys["wrapper"] = ["env", f"PATH={node.bin}"] if wrapped else []

    assert node.run("tensors", requirements=["trainer"], **keys).lines[-1] == "1.5+gpu 1.0"
    assert not any(path.startswith("/tensors/tensors") for path in index.requests)
    assert node.run("tensors", requirements=["tensors>=2"], **keys).lines[-1] == "tensors 2.0"
