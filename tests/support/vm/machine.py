"""This is a real virtual machine under QEMU, booted from the lab's image and a cloud's user
data.
"""

import itertools
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.machines import Box
from tests.support.vm.network import gateway_of

# scripts/install-vm-lab.sh fills this.
CACHE = Path("/var/cache/burstlane-vm-lab")
_KERNEL_OPTIONS = "root=LABEL=root rw console=ttyS0 net.ifnames=0 quiet systemd.show_status=yes"
# Code that always loads at one address need not be translated again for each process.
_UNDER_EMULATION = "nokaslr norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests"
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Hardware:
    """The GPUs are only named in the firmware, where the image's `nvidia-smi` reads of them."""

    gpus: int = 0
    gpu_name: str = ""
    gpu_memory_mib: int = 0
    nvme_disks: int = 0
    cpus: int = 1
    memory_mib: int = 2048


class VirtualMachine:
    """This is one QEMU process, with its disk and its console."""

    def __init__(self, folder, name, user_data, hardware):
        self.name, self.folder, self._hardware = name, folder, hardware
        self.tap, self._box = f"vm{next(_numbers)}", None
        (folder / "seed").mkdir(parents=True)
        (folder / "seed/user-data").write_text(user_data)

    def add_administrator(self, user):
        """Have cloud-init make a user who may sudo, as a cloud does that was given one's name."""
        users = [{"name": user, "sudo": "ALL=(ALL) NOPASSWD:ALL"}]
        text = f"#cloud-config\n{json.dumps({'users': users})}"
        (self.folder / "seed/vendor-data").write_text(text)

    def power_on(self, network, address):
        """The device `tap` has to exist in `network`."""
        self._make_disks(address)
        self._box = Box(network, self.folder / "qemu.log", *self._command())

    @property
    def is_running(self):
        return self._box.running

    def console(self):
        file = self.folder / "console"
        return file.read_text(errors="replace") if file.exists() else ""

    def cut_power(self):
        self._box.close()
        for disk in [*self.folder.glob("*.qcow2"), *self.folder.glob("*.raw")]:
            disk.unlink()

    def _make_disks(self, address):
        interface = {"addresses": [f"{address}/16"], "gateway4": gateway_of(address)}
        interface["accept-ra"] = False  # Or the boot waits for a router that never speaks.
        seed = {
            "meta-data": {
                "instance-id": self.name,
                "local-hostname": f"ip-{address}".replace(".", "-"),
            },
            "network-config": {"version": 2, "ethernets": {"eth0": interface}},
        }
        for name, content in seed.items():
            (self.folder / "seed" / name).write_text(json.dumps(content))
        new_disk = "qemu-img create -q -f qcow2"
        commands = [
            "genisoimage -quiet -volid cidata -joliet -rock -output seed.iso seed",
            f"{new_disk} -F raw -b {CACHE / 'disk.raw'} root.qcow2",
            *(f"truncate -s 20G nvme{number}.raw" for number in range(self._hardware.nvme_disks)),
        ]
        for command in commands:
            subprocess.run(command.split(), cwd=self.folder, check=True)

    def _command(self):
        folder, hardware = self.folder, self._hardware
        has_kvm = (CACHE / "accelerator").read_text().strip() == "kvm"
        gpus = f"{hardware.gpus}/{hardware.gpu_memory_mib}/{hardware.gpu_name}"
        options = [
            ("-machine", "q35,sata=off"),
            ("-accel", "kvm" if has_kvm else "tcg"),
            ("-cpu", "host" if has_kvm else "Nehalem"),
            ("-m", hardware.memory_mib),
            ("-smp", hardware.cpus),
            ("-display", "none"),
            ("-smbios", f"type=1,version={gpus}"),
            ("-serial", f"file:{folder}/console"),
            ("-kernel", CACHE / "kernel"),
            ("-initrd", CACHE / "initrd"),
            ("-append", _KERNEL_OPTIONS if has_kvm else f"{_KERNEL_OPTIONS} {_UNDER_EMULATION}"),
            ("-drive", f"file={folder}/root.qcow2,if=virtio,cache=unsafe"),
            ("-drive", f"file={folder}/seed.iso,format=raw,if=virtio,readonly=on"),
            ("-netdev", f"tap,id=net,ifname={self.tap},script=no,downscript=no"),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
            ("-device", "virtio-rng-pci"),
        ]
        for number in range(hardware.nvme_disks):
            drive = f"nvme{number}"
            options.append(
                ("-drive", f"file={folder}/{drive}.raw,format=raw,if=none,id={drive},cache=unsafe")
            )
            options.append(("-device", f"nvme,drive={drive},serial=local{number}"))
        return ["qemu-system-x86_64", "-nodefaults", *itertools.chain(*options)]
