"""These tests cover workloads that run in container images on Slurm."""

import shutil
import subprocess

import pytest

from burstlane.engines.engine import Mount, Order, OrderRefusedError, Run
from burstlane.engines.slurm.scripts import container_prefix
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.fleet import Shape
from tests.support.parts import missing
from tests.support.slurm import APPTAINER


def prefix(image, container, *mounts):
    order = Order(Run("k", "t", 1), "n", Shape(1, None, 0, 4000, 0, 0), image=image, mounts=mounts)
    return container_prefix(order, SlurmSettings(container=container))


@pytest.mark.parametrize(
    ("image", "for_apptainer", "for_pyxis"),
    [
        ("python:3.12", "docker://python:3.12", "python:3.12"),
        ("pytorch/pytorch", "docker://pytorch/pytorch", "pytorch/pytorch"),
        ("registry.example/a/b:1", "docker://registry.example/a/b:1", "registry.example#a/b:1"),
        ("docker://host:5000/b", "docker://host:5000/b", "host:5000#b"),
        ("/images/a.sif", "/images/a.sif", "/images/a.sif"),
    ],
)
def test_one_name_for_an_image_suits_both(image, for_apptainer, for_pyxis):
    assert for_apptainer in prefix(image, "apptainer")
    assert f"--container-image={for_pyxis}" in prefix(image, "pyxis")


def test_pyxis_gets_a_step_on_this_node_with_the_mounts(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    words = [*prefix("a", "pyxis", Mount("/data", False)), "sh", "-c", "echo $X"]
    env = {"PATH": str(tmp_path), "BURSTLANE_NODE": "gpu7"}
    given = subprocess.check_output(words, env=env, cwd=tmp_path, text=True).splitlines()
    assert given[:3] == ["-w", "gpu7", f"--container-workdir={tmp_path}"]
    mounts = "--container-mounts={scratch}:{scratch},{cache}:{cache},/data:/data:ro"
    assert mounts in given and given[-3:] == ["sh", "-c", "echo $X"]


def test_a_path_can_not_smuggle_in_a_second_mount():
    with pytest.raises(OrderRefusedError, match="can't be mounted"):
        prefix("a", "apptainer", Mount("/data,/etc", False))


def build_image(folder):
    """Build an image with a shell, `sleep`, their libraries, and one file that the host lacks."""
    root = folder / "root"
    for program in ("/bin/sh", "/bin/sleep"):
        linked = subprocess.check_output(["ldd", program], text=True).split()
        for path in (program, *(word for word in linked if word.startswith("/"))):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
    (root / "inside").write_text("in the image\n")
    # Unpacked, since a .sif is mounted through /dev/fuse, which many machines keep for root.
    image = folder / "tiny"
    env = {"PATH": f"{APPTAINER}:/usr/bin", "HOME": str(folder)}
    command = [APPTAINER / "apptainer", "--silent", "build", "--sandbox", image, root]
    subprocess.run(command, env=env, check=True)
    return str(image)


@pytest.mark.slurm
def test_an_image_runs_under_apptainer_and_gets_its_grace_period(slurm_cluster):
    if not APPTAINER.exists():
        missing("Apptainer")
    image, live = build_image(slurm_cluster.shared), slurm_cluster.live.up(**slurm_cluster.config)
    program = """
        trap 'sleep 1 && read words </inside && echo saved $words; exit' TERM
        read words </inside; echo "$words $ODD $CUDA_VISIBLE_DEVICES"; sleep 900 & wait
    """
    files, env = {"work.sh": program}, {"ODD": "$(it's)"}
    live.submit("job", "sh work.sh; exit", files, image=image, gpus=2, env=env, grace=120)
    live.submit("bad", "true", image=f"{slurm_cluster.shared}/absent.sif")
    live.submit("leaves", "sleep 900 & exit 4", image=image)
    live.wait_for_log("job", "in the image $(it's) 0,1")
    live.client.cancel("job")

    live.wait("job", "cancelled")
    assert "saved in the image" in live.log("job")
    assert len(live.wait("bad", "failed")["attempts"]) == 1 and "absent.sif" in live.log("bad")
    assert live.wait("leaves", "failed")["exit_code"] == 4
