"""This module defines the pool type for `cloud: kubernetes`: a cluster whose autoscaler rents."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self, cast

from pydantic import Field, model_validator

from burstlane.model.config.kubernetes import Key, KubernetesSettings, LabelValue
from burstlane.model.config.pools import PricedPool
from burstlane.model.providers.cluster_presets import (
    CUSTOM,
    PRESETS,
    REGION_LABEL,
    TYPE_LABEL,
    ZONE_LABEL,
    ClusterPreset,
)
from burstlane.model.providers.disks import Disks
from burstlane.model.providers.listed_offers import ListedOffer, check_types_differ
from burstlane.model.providers.provider import Provider
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Duration, PositiveDuration, choice

# The zone of the offers of a pool that lists no `zones`, and so lets the autoscaler choose.
ANY_ZONE = "any"
# Kubernetes charges nothing itself. Each pool has the descriptor of the cloud beneath it.
_KUBERNETES = Provider(name="kubernetes", is_real=False)

# The value of each label that a node has to have. None stands for one that it must not have.
Pins = dict[str, str | None]


class ClusterLabels(Section):
    """The labels by which a cluster's nodes say what they are."""

    type: Key = TYPE_LABEL
    """The label whose value is an offer's `type`."""
    region: Key = REGION_LABEL
    """The label whose value is the pool's `region`."""
    zone: Key = ZONE_LABEL
    """The label whose value is one of the pool's `zones`. A gang's nodes all have the same."""
    spot: dict[Key, LabelValue] = Field(default_factory=dict, max_length=10)
    """The labels that only spot nodes have. An offer with a `spot` price needs them."""
    on_demand: dict[Key, LabelValue] = Field(default_factory=dict, max_length=10)
    """The labels that only on-demand nodes have. By default such a node has none of `spot`'s."""


class _ProviderOfPreset:
    """This attribute gives each pool its own preset's descriptor."""

    def __get__(self, pool: "ManagedPool | None", _: type) -> Provider:
        return _KUBERNETES if pool is None else pool.facts.provider


class ManagedPool(PricedPool):
    """A Kubernetes cluster in a cloud. burstlane creates Jobs there, and its autoscaler rents."""

    provider = cast(Provider, _ProviderOfPreset())
    runs_in_pods = True
    has_autoscaler = True

    preset: Annotated[str, choice(*PRESETS)]
    """Whose cluster it is: `eks` or `aks` with Karpenter, `gke`, or `custom` for any other."""
    kubernetes: KubernetesSettings = KubernetesSettings()
    """How the pool uses its Kubernetes cluster."""
    offers: tuple[ListedOffer, ...] = Field(default=(), max_length=1000)
    """The instance types of a `custom` cluster, with their prices."""
    node_labels: ClusterLabels = ClusterLabels()
    """The labels by which the nodes of a `custom` cluster say what they are."""
    provision_timeout: PositiveDuration = Field(default=600, json_schema_extra={"default": "10m"})
    """How long the autoscaler gets to bring a node. After that the offer counts as sold out."""
    gang_wait: PositiveDuration = Field(default=180, json_schema_extra={"default": "3m"})
    """How long the first node of a gang waits for the others, from when it could take work."""
    max_linger: Duration = Field(default=3600, json_schema_extra={"default": "1h"})
    """How long a released node stays in the books and under the cap, if the autoscaler keeps it."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, data: Any) -> Any:
        """Fill in the keys whose defaults depend on the preset."""
        if not isinstance(data, dict):
            return data
        if "preset" not in data:
            raise KeyProblem(("preset",), f"say whose cluster it is: {', '.join(PRESETS)}.")
        if (preset := PRESETS.get(str(data["preset"]).lower())) is None:
            return data
        defaults = cls.defaults_on(preset.provider, data.get("region"))
        return defaults | {"disk_size": preset.disk_size} | _markets_priced_in(data) | data

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.joins:
            raise KeyProblem(("joins",), "a cluster's nodes can't join another. Remove this key.")
        if not (self.kubernetes.kubeconfig or self.kubernetes.context):
            problem = "name the cluster, with `kubeconfig` or `context`."
            raise KeyProblem(("kubernetes",), problem)
        if not (self.kubernetes.supervisor_image or self.kubernetes.supervisor_path):
            problem = "its pods need burstlane's image. Add `supervisor_image`."
            raise KeyProblem(("kubernetes",), problem)
        for key in ("join", "kubeadm"):
            if getattr(self.kubernetes, key):
                raise KeyProblem(("kubernetes", key), "its autoscaler adds nodes. Remove this key.")
        if self.region is None:
            raise KeyProblem(("region",), "every node is checked against this key. Add it.")
        self.check_country()
        for zone in self.zones:
            if not self.has_zone(zone):
                example = self.facts.zone_example.replace("{region}", self.region)
                problem = f"{zone!r} is not a zone of {self.region}. Write one like {example}."
                raise KeyProblem(("zones",), problem)
        return self

    @model_validator(mode="after")
    def _check_offers(self) -> Self:
        if self.preset != CUSTOM:
            for key in sorted(self.model_fields_set & {"offers", "node_labels"}):
                raise KeyProblem((key,), f"this key is only for `preset: {CUSTOM}`. Remove it.")
            return self
        if not self.offers:
            raise KeyProblem(("offers",), "list the cluster's instance types, with their prices.")
        check_types_differ(self.offers)
        if any(offer.spot is not None for offer in self.offers) and not self.node_labels.spot:
            problem = "an offer has a `spot` price. Give the labels that tell spot nodes apart."
            raise KeyProblem(("node_labels", "spot"), problem)
        return self

    def warnings(self) -> Iterator[str]:
        if self.preset == CUSTOM and "egress_per_gb" not in self.model_fields_set:
            yield "does not say what egress costs, so a high price is assumed. Set `egress_per_gb`."

    @property
    def facts(self) -> ClusterPreset:
        return PRESETS[self.preset]

    @property
    def vendor(self) -> str:
        return self.provider.name

    @property
    def linked(self) -> bool:
        return True

    @property
    def location(self) -> tuple[str | None, ...]:
        return self.cloud, self.preset, self.region, self.kubernetes.context

    def disks_for(self, instance_type: str, gpus: int) -> Disks:
        return Disks(self.facts.disk_type, self.disk_gib, self.disk_gib)

    def has_zone(self, label: str) -> bool:
        """Return whether a node with this zone label is certain to be in the pool's country."""
        pattern = self.facts.zone_pattern.replace("{region}", re.escape(self.region or ""))
        return re.fullmatch(pattern, label) is not None

    def pins(self, instance_type: str, market: str, zone: str) -> Pins:
        """Return the labels that make a node the one that an offer has priced."""
        names = self.node_labels
        pins: Pins = {names.region: self.region, names.type: instance_type}
        if zone != ANY_ZONE:
            pins[names.zone] = zone
        for pattern, labels in self.facts.labels_by_type.items():
            pins |= labels if fnmatchcase(instance_type, pattern) else {}
        own = {"spot": names.spot, "on-demand": names.on_demand or dict.fromkeys(names.spot)}
        return pins | dict(self.facts.markets.get(market) or own[market])


def _markets_priced_in(data: dict[str, Any]) -> dict[str, list[str]]:
    """Return the default `markets` of a pool that spells its offers out, as they were written."""
    offers = data["offers"] if isinstance(data.get("offers"), list) else []
    markets = [
        key.replace("_", "-")
        for key in ("spot", "on_demand")
        if any(isinstance(offer, dict) and offer.get(key) is not None for offer in offers)
    ]
    return {"markets": markets} if markets else {}
