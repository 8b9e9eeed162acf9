"""This stands in for Karpenter: it adds real kubelets for pending pods, and removes empty ones.

It knows nothing of burstlane. It goes by selectors and annotations, as Karpenter documents them.
"""

import itertools
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

from burstlane.engines.kubernetes.api import path_of

TYPE, MARKET = "node.kubernetes.io/instance-type", "karpenter.sh/capacity-type"
REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"
_SOLD_OUT = "Failed to schedule pod, no instance type has the offering"
_numbers = itertools.count(1)


@dataclass
class Instance:
    """This is one machine on the stand-in's bill."""

    name: str
    type: str
    market: str
    started_at: float | None = None
    ended_at: float | None = None
    used_at: float | None = None
    reclaimed: bool = False


class Autoscaler:
    """`stock` limits the machines of a type and market. Past it, the answer is `says_no`.

    Past `most_delivered` machines, one that has been ordered comes only when that is raised.
    """

    def __init__(self, lab, region="eu-west-2"):
        self.lab, self.region, self.zone = lab, region, f"{region}a"
        self.stock, self.says_no, self.keeps_empty_s = {}, True, 1.5
        self.asked, self.instances, self.repacked = [], {}, []
        self.most_delivered, self._ordered = math.inf, []
        self._answered, self._lock = set(), threading.RLock()
        self._stopping, self._failure = threading.Event(), None
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def live(self):
        return [found for found in list(self.instances.values()) if found.ended_at is None]

    def give_notice(self, name):
        """Taint the node, as Karpenter does. It evicts no pod that asks not to be disrupted."""
        self.instances[name].reclaimed = True
        taints = [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]
        self.lab.admin.patch(path_of("nodes", name=name), {"spec": {"taints": taints}})

    def remove(self, name):
        with self._lock:
            if (instance := self.instances[name]).ended_at is None:
                self.lab.script("kill-node", name)
                self.lab.admin.delete(path_of("nodes", name=name))
                instance.ended_at = time.time()

    def close(self):
        self._stopping.set()
        self._thread.join()
        for instance in self.live():
            self.remove(instance.name)
        if self._failure:
            raise self._failure

    def _run(self):
        try:
            with self.lab.network():
                while not self._stopping.wait(0.3):
                    self._look()
        except Exception as error:
            self._failure = error

    def _look(self):
        if self._ordered and len(self.instances) < self.most_delivered:
            return self._deliver(*self._ordered.pop(0))
        pods = self.lab.get("pods")
        live = [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
        # A pod that is being deleted would be listed for a minute more if its node went first.
        leaving = [pod for pod in pods if "deletionTimestamp" in pod["metadata"]]
        used = {pod["spec"].get("nodeName") for pod in live + leaving}
        awaited = set()  # These empty nodes suit a pending pod, which the scheduler will put there.
        for pod in live:
            about, wanted = pod["metadata"], pod["spec"].get("nodeSelector", {})
            if about.get("annotations", {}).get("karpenter.sh/do-not-disrupt") != "true":
                self.repacked.append(about["name"])
            conditions = pod["status"].get("conditions", ())
            is_stuck = any(condition.get("reason") == "Unschedulable" for condition in conditions)
            if not is_stuck or TYPE not in wanted or about["uid"] in self._answered:
                continue
            kind = wanted[TYPE], wanted.get(MARKET, "spot")
            suitable = {
                instance.name
                for instance in self.live()
                if (instance.type, instance.market) == kind and not instance.reclaimed
            }
            if not (empty := suitable - used - awaited):
                return self._order(pod, *kind)
            awaited.add(min(empty))
        for instance in self.live():
            if instance.name in used | awaited or instance.used_at is None:
                instance.used_at = time.time()
            elif time.time() > instance.used_at + self.keeps_empty_s:
                self.remove(instance.name)
        return None

    def _order(self, pod, kind, market):
        self.asked.append((kind, market))
        running = Counter((instance.type, instance.market) for instance in self.live())
        if running[kind, market] < self.stock.get((kind, market), 100):
            self._say(pod, "Nominated", "Pod should schedule on: nodeclaim/default")
            self._ordered.append((pod, kind, market))
        elif self.says_no:
            self._say(pod, "FailedScheduling", _SOLD_OUT)
        self._answered.add(pod["metadata"]["uid"])

    def _deliver(self, pod, kind, market):
        name = f"ip-{next(_numbers)}"
        labels = {TYPE: kind, MARKET: market, REGION: self.region, ZONE: self.zone}
        listed = ",".join(f"{label}={value}" for label, value in labels.items())
        instance = self.instances[name] = Instance(name, kind, market)
        self.lab.script("add-node", name, 1, f"--node-labels={listed}")
        (node,) = self.lab.get("nodes", f"kubernetes.io/hostname={name}")
        created = datetime.fromisoformat(node["metadata"]["creationTimestamp"])
        instance.started_at = created.timestamp()
        self._answered.discard(pod["metadata"]["uid"])  # Another pod may have taken its node.
        if self.region != pod["spec"]["nodeSelector"].get(REGION):
            self._bind(pod, name)

    def _bind(self, pod, node):
        """Put a pod where it did not ask to be, as a scheduler that ignores selectors would."""
        about = pod["metadata"]
        binding = {"metadata": {"name": about["name"]}, "target": {"kind": "Node", "name": node}}
        path = path_of("pods", about["namespace"], about["name"])
        self.lab.admin.create(f"{path}/binding", binding)

    def _say(self, pod, reason, message):
        about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{about['name']}."},
            "involvedObject": about | {"kind": "Pod"},
            "type": "Normal" if reason == "Nominated" else "Warning",
            "reason": reason,
            "message": message,
            "lastTimestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        }
        self.lab.admin.create(path_of("events", about["namespace"]), event)
