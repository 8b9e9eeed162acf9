"""A member that has an `image` runs in it, with Docker.

The supervisor runs inside the container, with its own Python. The container is the job user's, with
no capabilities, and shares the node's network and process numbers. So the node's firewall binds it
like any other job, and the one-machine engine sees and signals it in the same way.
"""

import base64
import csv
import fcntl
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from burstlane.bridge.system import has, install, run
from burstlane.direct import layout
from burstlane.direct.node import users
from burstlane.direct.node.fetching import fetching_for
from burstlane.direct.node.launcher import in_memory_file
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import (
    REGISTRY_PASSWORD,
    REGISTRY_USER,
    MemberSpec,
    PullOrders,
    pull_orders,
)
from burstlane.supervisor.folders import MemberFolder
from burstlane.system.detached import Launch, start_detached

_DOCKER_HUB = "https://index.docker.io/v1/"
_INSTALLING = layout.AGENT_SOCKET.with_name("installing-docker")
_APPARMOR = Path("/sys/kernel/security/apparmor")
_PULL_TRIES = 3
# Docker's exit codes for a container that it could not start.
_NOT_STARTED = (125, 126, 127)


class ContainerOrders(PullOrders):
    """Says which image to run a member in, and what the container is given."""

    spec: MemberSpec
    variables: dict[str, str]
    mounts: list[str]
    with_gpus: bool


def launch_in(
    spec: MemberSpec, variables: Mapping[str, str], mounts: Sequence[str], with_gpus: bool
) -> Launch:
    """Return what starts this module as a process, which stands for the member while it pulls."""
    orders = ContainerOrders(
        **pull_orders(spec["image"] or "", spec["env"] | dict(variables)),
        spec=spec,
        variables=dict(variables),
        mounts=list(mounts),
        with_gpus=with_gpus,
    )

    def launch(folder: Path, lock: int, errors: int) -> None:
        with in_memory_file(orders) as stdin:
            words = [f"{layout.PROGRAMS}/python", "-m", __name__, str(folder)]
            start_detached(words, folder, lock, errors, stdin=stdin)

    return launch


def provide_docker(*, with_gpus: bool) -> None:
    """Install Docker and NVIDIA's hook for it, if the image lacks them."""
    with _INSTALLING.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lacks_hook = with_gpus and not has("nvidia-container-runtime-hook")
        # Docker's package only recommends it, yet under such a kernel no container starts without.
        install("docker", *(["apparmor_parser"] if _APPARMOR.is_dir() else []))
        if lacks_hook:
            install("nvidia-container-runtime-hook")
            run("systemctl", "restart", "docker")  # It looks for the hook when it starts.


def registry_of(image: str) -> str:
    """Return the name under which Docker looks up the credentials for an image."""
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return first if is_host and first not in ("docker.io", "index.docker.io") else _DOCKER_HUB


def gpu_options(devices: Path = Path("/dev")) -> list[str]:
    """Return the options that give a container the GPUs, and keep them there.

    NVIDIA's hook opens the devices behind systemd's back, so a reload of systemd takes them from
    running containers. It leaves alone those that Docker was told of.
    """
    found = (path for path in sorted(devices.glob("nvidia*")) if path.is_char_device())
    return ["--gpus=all", *(f"--device={path}" for path in found)]


def docker_run(folder: Path, orders: ContainerOrders) -> list[str]:
    """Return the command that runs the member's supervisor in its container."""
    user, supervisor = users.job_user(), layout.PROGRAMS / "supervisor"
    words = ["docker", "run", "--rm", "--interactive", "--pull=never", "--log-driver=none"]
    words += ["--no-healthcheck", "--network=host", "--pid=host", "--ipc=host"]
    words += [f"--user={user.pw_uid}:{user.pw_gid}", "--cap-drop=ALL"]
    words += ["--security-opt=no-new-privileges", "--ulimit=memlock=-1"]
    words += [f"--group-add={group}" for group in users.device_groups()]
    words += gpu_options() if orders["with_gpus"] else []
    words += [f"--env={name}={value}" for name, value in users.login_variables(user).items()]
    writable = [layout.MEMBERS, layout.SCRATCH, Path(user.pw_dir), *map(Path, orders["mounts"])]
    words += [_mount(path) for path in dict.fromkeys(writable) if path.exists()]
    words += [_mount(layout.PROGRAMS, "readonly"), f"--workdir={folder}"]
    words += [f"--entrypoint={supervisor}/lib/loader", "--", orders["image"]]
    words += ["--library-path", f"{supervisor}/lib", f"{supervisor}/python", "-X", "utf8"]
    return [*words, "-m", "burstlane.direct.node.member"]


def _mount(path: Path, *options: str) -> str:
    line = io.StringIO()  # Docker reads this option as CSV.
    csv.writer(line).writerow(["type=bind", f"source={path}", f"target={path}", *options])
    return f"--mount={line.getvalue().rstrip()}"


def pull_ahead(orders: PullOrders) -> None:
    """Pull an image before its member comes. That pulls it too, and reports any failure."""
    with suppress(BurstlaneError, OSError):
        _pull(orders, lambda: False)


def _pull(orders: PullOrders, is_stopped: Callable[[], object]) -> None:
    """Pull the image, unless the member is stopped. A tag is pulled each time: it may move."""
    image = orders["image"]
    with suppress(BurstlaneError):
        digests = run("docker", "image", "inspect", "--format={{len .RepoDigests}}", "--", image)
        if "@sha256:" in image or digests == "0":  # The second was built or loaded on this node.
            return
    with tempfile.TemporaryDirectory(dir=layout.AGENT_SOCKET.parent) as folder:
        words = ["docker"]
        if login := orders["login"]:
            auth = {"auth": base64.b64encode(":".join(login).encode()).decode()}
            Path(folder, "config.json").write_text(
                json.dumps({"auths": {registry_of(image): auth}})
            )
            words += ["--config", folder]
        for tries in range(1, _PULL_TRIES + 1):
            failure = _run_unless_stopped(is_stopped, [*words, "pull", "--quiet", "--", image])
            if failure is None:
                return
            time.sleep(tries if tries < _PULL_TRIES else 0)
    raise BurstlaneError(
        f"the image {image} can't be pulled: {failure}. For a private one, give the job the "
        f"secrets {REGISTRY_USER} and {REGISTRY_PASSWORD}."
    )


def _run_unless_stopped(is_stopped: Callable[[], object], words: list[str]) -> str | None:
    """Return the command's last words if it fails."""
    with subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
    ) as process:
        while not is_stopped():
            with suppress(subprocess.TimeoutExpired):
                said = process.communicate(timeout=0.5)[1]
                return " ".join(said.split())[-400:] if process.returncode else None
        process.kill()
    return None


def _run_member(member: MemberFolder, orders: ContainerOrders) -> None:
    provide_docker(with_gpus=orders["with_gpus"])
    _pull(orders, member.stop_request)
    if member.stop_request():
        return
    given = json.dumps({"folder": str(member.path), "variables": orders["variables"]})
    code = subprocess.run(docker_run(member.path, orders), input=given, text=True).returncode
    if code in _NOT_STARTED and not member.reports():
        said = " ".join((member.path / "errors").read_text(errors="replace").split())[-400:]
        raise BurstlaneError(f"Docker could not start the image {orders['image']}: {said}")


def _fail(member: MemberFolder, error: BurstlaneError) -> None:
    """Write the exit report that the supervisor, which never ran, would have written."""
    report = {"number": 1, "at": time.time(), "kind": "exit", "error": str(error)[:2000]}
    descriptor = os.open(member.path / "reports", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    with os.fdopen(descriptor, "w") as spool:
        print(json.dumps(report), file=spool)


if __name__ == "__main__":
    own_folder = MemberFolder(Path(sys.argv[1]))
    try:
        own_orders: ContainerOrders = json.load(sys.stdin)
        with fetching_for(own_orders["spec"], own_orders["variables"]):
            _run_member(own_folder, own_orders)
    except BurstlaneError as failure:
        _fail(own_folder, failure)
