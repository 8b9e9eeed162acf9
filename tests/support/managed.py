"""This is a second real cluster, which plays a cloud's. No route leads from it to home.

Home reaches only its API server, through a relay, with the rights of the chart burstlane-pool.
"""

import json
import os
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from burstlane.engines.kubernetes.objects import read_job
from burstlane.engines.kubernetes.runtime import pack
from burstlane.managed import claims
from burstlane.supervisor.network.relay import Relay
from tests.support.autoscaler import Autoscaler
from tests.support.kubernetes import BURSTLANE, BUSYBOX, CHART, TEAMS, TOOLS, Lab
from tests.support.live import until

_PRICES = """cloud,region,instance_type,on_demand_usd_h,spot_usd_h
aws,eu-west-2,g4dn.xlarge,0.6,0.2
aws,eu-west-2,g5.xlarge,1.3,0.5
"""


class CloudLab(Lab):
    """This cluster starts with no nodes. Its administrator's calls work from any network."""

    def up(self, home_lab=None):
        """Take burstlane's image from the lab at home if there is one, and else build it."""
        self.script("up")
        if home_lab is None:
            pack(self.supervisor)
            self.script("add-image", BURSTLANE, self.folder / "image")
        for image in (home_lab.folder / "k8s/images").glob("*burstlane*") if home_lab else ():
            os.link(image, self.folder / "k8s/images" / image.name)
        helm = [TOOLS / "helm", "install", "burstlane", CHART.with_name("burstlane-pool")]
        with self.network():
            values = json.dumps({"teams": TEAMS})
            self.run(*helm, "-n", "burstlane", "--create-namespace", "-f", "-", stdin=values)
            self.pool_token = self.token("burstlane")

    def get(self, kind, selector=""):
        with self.network():
            return super().get(kind, selector)

    def dial_api(self):
        with self.network():
            return socket.create_connection(("127.0.0.1", 443))


class ManagedCluster:
    """This is one test's use of the cloud's cluster, from the network that the test is in."""

    def __init__(self, lab, folder):
        self.lab, self.autoscaler = lab, Autoscaler(lab)
        listener = socket.create_server(("127.0.0.1", 0))
        self._relay = Relay(listener, lab.dial_api, most=200)
        server = f"https://127.0.0.1:{listener.getsockname()[1]}"
        kubeconfig = lab.write_kubeconfig(folder / "eks.conf", server, token=lab.pool_token)
        self.settings = {"kubeconfig": kubeconfig, "image": BUSYBOX, "supervisor_image": BURSTLANE}
        (prices := folder / "prices.csv").write_text(_PRICES)
        self.config = {"prices": {"api": False, "file": str(prices)}, "min_cpus_per_gpu": 0}

    def pool(self, **changes):
        """Return a pool on this cluster, which sells London's T4s and A10Gs."""
        return {
            "cloud": "kubernetes",
            "preset": "eks",
            "region": "eu-west-2",
            "types": ["g4dn.xlarge", "g5.xlarge"],
            "max_gpus": 4,
            "boot_time": 5,
            "idle_timeout": 0,
            "provision_timeout": "80s",
            "kubernetes": self.settings,
        } | changes

    def host_of(self, node):
        """Return the cluster's name for a node that burstlane has rented."""
        (link,) = self.lab.get("pods", f"burstlane/link={node}")
        return link["spec"]["nodeName"]

    def records(self):
        """Return what the claims say of the nodes."""
        jobs = map(read_job, self.lab.get("jobs", claims.CLAIM))
        found = (
            claims.claim_in(job, key) for job in jobs for key in (claims.RECORD, claims.SURPLUS)
        )
        return [claim.record for claim in found if claim]

    def reclaim(self, node):
        """Give notice. The stand-in removes the node once it is empty."""
        host = self.host_of(node)
        with self.lab.network():
            self.autoscaler.give_notice(host)

    def close(self):
        self._relay.close()
        with self.lab.network():
            try:
                self.autoscaler.close()
            finally:
                until(self._is_cleared)

    def _is_cleared(self):
        self.lab.delete_all("jobs", propagationPolicy="Background")
        self.lab.delete_all("pods", gracePeriodSeconds=0)
        return not (self.lab.get("jobs") or self.lab.get("pods"))


@contextmanager
def running_cloud_lab(home_lab=None):
    with tempfile.TemporaryDirectory(prefix="burstlane-k8s-") as folder:
        lab = CloudLab(Path(folder))
        try:
            lab.up(home_lab)
            yield lab
        finally:
            lab.down()
