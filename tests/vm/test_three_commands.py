"""From a laptop to a real machine in three commands, and what that machine can't do to home.

All share one installation, and the machine that is left after the reclaim.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from pydoc_data.topics import topics
from urllib.request import Request, urlopen

import numpy as np
import pytest

from burstlane.cli.demo import train as model
from burstlane.direct import layout
from tests.support.parts import REPOSITORY
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import INDEX_URL, running_lab
from tests.support.vm.network import HOME_ADDRESS, METADATA_URL

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

JOBS = Path(__file__).with_name("jobs")
RUN = "run --gpus 1 --requirements requirements.txt --checkpoint-dir ckpt -- python train.py"
# The routes at which a node or an attempt shows its own token.
FOR_NODES = re.compile(r"/v1/(nodes/\{name\}/|attempts/|files)")


@pytest.fixture(scope="module")
def laptop():
    with running_lab() as lab:
        environment = lab.folder / "venv"
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        install = [environment / "bin/pip", "install", "--quiet", ".[aws]"]
        subprocess.run(install, cwd=REPOSITORY, check=True)
        with laptop_beside(lab, "aws", environment) as laptop:
            laptop.connect_aws()
            yield laptop


def project(laptop, name):
    folder = laptop.folder / name
    folder.mkdir()
    shutil.copy(JOBS / "train.py", folder)
    shutil.copy(model.__file__, folder / "model.py")
    (folder / "text.txt").write_text("".join(topics.values()))  # Python's language reference.
    (folder / "requirements.txt").write_text(f"--index-url {INDEX_URL}\nnumpy\n")
    return folder


def weights_of(laptop, workload):
    laptop.command("outputs", workload["id"], workload["id"])
    with np.load(laptop.folder / workload["id"] / "weights.npz") as weights:
        return {name: array.tobytes() for name, array in weights.items()}


def newest(laptop):
    return max(laptop.client.workloads(ended_too=True), key=lambda workload: workload["sequence"])


def output_of(laptop, name, run, files=None, **keys):
    laptop.submit(name, run, files, gpus=1, market="spot", **keys)
    laptop.wait(name)
    return laptop.log(name)


def test_a_reclaimed_job_resumes_on_a_second_machine_and_ends_as_if_undisturbed(laptop):
    folder, printed = project(laptop, "reclaimed"), laptop.folder / "printed"
    (folder / "slow-down").touch()
    with printed.open("w") as output:
        run = laptop.start("burstlane", *RUN.split(), folder=folder, stdout=output, stderr=output)
    laptop.wait_until(lambda: "step 100:" in printed.read_text() or run.poll() is not None)
    assert run.returncode is None, printed.read_text() + laptop.account_of_events()
    (first_node,) = laptop.cloud.account.nodes()
    laptop.cloud.give_notice(first_node)
    laptop.wait_until(lambda: run.poll() is not None)
    assert run.returncode == 0, printed.read_text() + laptop.account_of_events()

    reclaimed = laptop.client.workload(newest(laptop)["id"])
    first, second = reclaimed["attempts"]
    assert (first["market"], first["node"]) == ("spot", first_node)
    assert second["node"] in laptop.lab.machines.keys() - {first_node}
    starts = re.findall(r"starting after step (\d+)", printed.read_text())
    assert starts[0] == "0" and int(starts[1]) >= 100
    assert float(re.findall(r"step 300: loss (\S+)", printed.read_text())[0]) < 3  # From 4.9.
    assert Decimal(reclaimed["cost"]) > 0
    assert Decimal(laptop.client.cost()["burst"]) > 0
    laptop.wait_until(lambda: laptop.cloud.account.nodes() == [second["node"]])

    laptop.command(*RUN.split(), folder=project(laptop, "undisturbed"))
    undisturbed = laptop.client.workload(newest(laptop)["id"])
    assert len(undisturbed["attempts"]) == 1
    assert weights_of(laptop, reclaimed) == weights_of(laptop, undisturbed)


def test_through_its_link_a_node_reaches_only_its_own_routes_even_with_an_admins_token(laptop):
    token = (laptop.home / "token").read_text().strip()
    url = json.loads((laptop.home / "server.json").read_text())["url"]
    with urlopen(
        Request(f"{url}/openapi.json", headers={"Authorization": f"Bearer {token}"})
    ) as reply:
        described = json.load(reply)["paths"]
    routes = [
        (method.upper(), re.sub(r"\{.*?\}", "x", path))
        for path, methods in described.items()
        for method in methods
        if not FOR_NODES.match(path)
    ]
    routes += [("GET", page) for page in ("/", "/openapi.json", "/metrics", "/workloads")]
    assert ("GET", "/v1/workloads") in routes
    with socket.create_server(("127.0.0.1", 0)) as at_home:
        address = f"127.0.0.1:{at_home.getsockname()[1]}"
        as_a_proxy = [("CONNECT", address), ("GET", f"http://{address}/")]
        files = {
            "ask_home.py": (JOBS / "ask_home.py").read_text(),
            "requests.json": json.dumps(routes + as_a_proxy),
        }
        laptop.set_secret("ADMIN_TOKEN", token)
        run = f"python3 ask_home.py {layout.HOME_PORT}"
        statuses = json.loads(output_of(laptop, "ask", run, files, secrets=["ADMIN_TOKEN"]))
        at_home.setblocking(False)
        with pytest.raises(BlockingIOError):
            at_home.accept()
    assert {statuses[f"{method} {path}"] for method, path in routes} == {403}
    assert all(statuses[f"{method} {target}"] >= 400 for method, target in as_a_proxy)


def test_that_link_is_the_only_way_from_a_node_to_home(laptop):
    listening = output_of(laptop, "listeners", "ss --no-header --listening --numeric -tx -e")
    (node,) = laptop.cloud.account.nodes()
    # sshd listens for each forward of a port, an agent or X11 in the cgroup of its session.
    in_sessions = [line for line in listening.splitlines() if re.search("cgroup:.*session-", line)]
    assert [line.split()[4] for line in in_sessions] == [f"127.0.0.1:{layout.HOME_PORT}"]
    assert "/tmp/ssh-" not in listening

    at_home = laptop.lab.network.home.run("ss", "--no-header", "--listening", "--numeric", "-tu")
    assert {line.split()[4].rpartition(":")[0] for line in at_home.splitlines()} == {"127.0.0.1"}

    from_outside = {
        (opening.source, opening.ports)
        for opening in laptop.cloud.instances()[node].openings
        if opening.source != laptop.cloud.instances()[node].private_address
    }
    assert from_outside == {(f"{HOME_ADDRESS}/32", (22, 22))}


def test_a_job_has_a_home_folder_but_neither_root_nor_the_nodes_credentials(laptop):
    secrets = [
        layout.NODE_SCRIPT,
        layout.HOST_KEY_FILE,
        layout.AGENT_SOCKET.with_name("welcome.json"),
        "/var/lib/cloud/instance/user-data.txt",
        "/var/lib/cloud/instance/scripts/part-001",
    ]
    run = f"""
        touch ~/notes && id --user --name
        sudo --non-interactive true 2>/dev/null && echo "may sudo"
        for file in {" ".join(map(str, secrets))}; do
            cat $file 2>&1 >/dev/null | grep -q 'Permission denied' || echo "$file is not closed"
        done
        curl --silent --request PUT {METADATA_URL}/latest/api/token || echo "no metadata"
        findmnt --noheadings --output SOURCE --nofsroot --target . | tail -n 1
    """
    lines = output_of(laptop, "unprivileged", f"set +e +o pipefail\n{run}").splitlines()
    assert lines == [layout.JOB_USER, "no metadata", "/dev/nvme0n1"]
