"""What a direct node makes of its GPUs, its disks and its images' names."""

import pwd

import pytest

from burstlane.bridge import system
from burstlane.direct import layout
from burstlane.direct.node import gpus, users
from burstlane.direct.node.containers import gpu_options, registry_of
from burstlane.direct.node.disks import blank_local_disks
from burstlane.model.errors import BurstlaneError

SOUND = "0, GPU-1f, 580.65.06, 0\n1, GPU-2e, 580.65.06, [N/A]\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that gives the machine a program with this shell text."""
    monkeypatch.setattr(system, "_PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_RETRY_S", 0)

    def add(program, text):
        (tmp_path / program).write_text(f"#!/bin/sh\nPATH=/bin:/usr/bin\n{text}\n")
        (tmp_path / program).chmod(0o755)

    return add


@pytest.mark.parametrize(
    ("listing", "kernel_log", "problem"),
    [
        ("0, GPU-1f, 580.65.06, 0\n", "", "1 of its 2 GPUs"),
        (SOUND.replace(", 0\n", ", 3\n"), "", "GPU 0 has had 3 uncorrected"),
        (SOUND.replace("[N/A]", "[GPU requires reset]"), "", "broken GPU: 1, GPU-2e"),
        (SOUND, "NVRM: Xid (PCI:0000:10:1c): 79, GPU has fallen off the bus.", "Xid 79"),
    ],
)
def test_a_bad_gpu_is_named(machine, listing, kernel_log, problem):
    machine("nvidia-smi", f"printf '{listing}'")
    machine("dmesg", f"echo '{kernel_log}'")
    with pytest.raises(BurstlaneError, match=problem):
        gpus.prove(2)


def test_a_driver_that_is_still_loading_is_waited_for(machine, tmp_path):
    tries = tmp_path / "tries"
    machine("nvidia-smi", f"echo >>{tries}; [ $(wc -l <{tries}) = 3 ] && printf '{SOUND}'")
    machine("dmesg", "echo 'NVRM: Xid (PCI:0000:10:1c): 13, a fault of some program'")
    gpus.prove(2)
    assert tries.read_text() == "\n\n\n"


def test_a_machine_on_which_cuda_never_starts_is_bad(machine, monkeypatch):
    monkeypatch.setattr(gpus, "_READY_WITHIN_S", 0)
    machine("nvidia-smi", f"printf '{SOUND}'")
    machine("python3", "echo 802")
    with pytest.raises(BurstlaneError, match="cuInit returns error 802"):
        gpus.prove(2)


def test_only_a_node_with_gpus_needs_a_driver(machine):
    gpus.prove(0)
    with pytest.raises(BurstlaneError, match=r"no NVIDIA driver.*`image`"):
        gpus.prove(1)


def test_only_blank_local_disks_are_formatted():
    def disk(name, model, **more):
        return {
            "name": name,
            "path": f"/dev/{name}",
            "type": "disk",
            "size": 9,
            "model": model,
        } | more

    devices = [
        disk("nvme0n1", "Amazon Elastic Block Store"),
        disk("nvme1n1", "nvme_card-pd"),
        disk("nvme2n1", "MSFT NVMe Accelerator v1.0"),
        disk("nvme3n1", "Amazon EC2 NVMe Instance Storage", fstype="LVM2_member"),
        disk("nvme4n1", "Microsoft NVMe Direct Disk", children=[{}]),
        disk("nvme5n1", "Microsoft NVMe Direct Disk v2"),
        disk("nvme6n1", "nvme_card0"),
        disk("sdb", "Virtual Disk"),
    ]
    assert blank_local_disks(devices) == {"/dev/nvme5n1": 9, "/dev/nvme6n1": 9}


@pytest.mark.parametrize(
    ("image", "registry"),
    [
        ("python:3.12", "https://index.docker.io/v1/"),
        ("vllm/vllm-openai:v0.9", "https://index.docker.io/v1/"),
        ("docker.io/acme/train", "https://index.docker.io/v1/"),
        ("nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io"),
        ("registry:5000/train", "registry:5000"),
    ],
)
def test_a_password_goes_only_to_its_images_registry(image, registry):
    assert registry_of(image) == registry


def test_a_container_is_told_of_each_of_the_drivers_devices(tmp_path):
    for name in ("nvidia0", "nvidiactl", "tty"):
        (tmp_path / name).symlink_to("/dev/null")
    (tmp_path / "nvidia-caps").mkdir()
    devices = [f"--device={tmp_path}/{name}" for name in ("nvidia0", "nvidiactl")]
    assert gpu_options(tmp_path) == ["--gpus=all", *devices]


def test_jobs_never_run_as_an_account_that_somebody_else_made(machine, monkeypatch):
    theirs = pwd.struct_passwd((layout.JOB_USER, "x", 1000, 1000, "Ubuntu", "/home/x", "/bin/sh"))
    monkeypatch.setattr(pwd, "getpwall", lambda: [theirs])
    with pytest.raises(BurstlaneError, match="a user burstlane-job of its own"):
        users.add_job_user()


def test_azures_administrator_is_none_of_a_nodes_own_users():
    from burstlane.clouds.azure.machines import _USER as ADMINISTRATOR

    assert ADMINISTRATOR not in (layout.JOB_USER, layout.GATEWAY_USER)


def test_an_image_with_no_timers_for_updates_is_no_failure(machine, tmp_path):
    machine("systemctl", f'echo "$@" >{tmp_path}/asked; exit 5')
    system.stop_automatic_updates()
    assert (tmp_path / "asked").read_text().startswith("stop apt-daily-upgrade.timer")
