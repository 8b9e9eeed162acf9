"""An operator spells out the instance types of a pool whose cloud has no price list."""

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from burstlane.model.gpus import NO_GPUS
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Cpus, GpuSet, Money, Name, Size


class ListedOffer(Section):
    """An instance type that is on sale. Prices are for an hour, in `currency`."""

    type: Name
    """The instance type's name."""
    gpus: GpuSet = NO_GPUS
    """The GPUs of one machine. By default it has none."""
    gpu_memory: Size | None = None
    """The memory of each GPU. By default it is that of the GPU model."""
    cpus: Cpus
    """The cores of one machine."""
    memory: Size = 64 * 10**9
    """The memory of one machine."""
    disk: Size = 10**12
    """The disk space of one machine."""
    on_demand: Money | None = None
    """The on-demand price. Without it the type is not sold on demand."""
    spot: Money | None = None
    """The first spot price. Without it the type is not sold as spot."""

    @model_validator(mode="after")
    def _check_price(self) -> Self:
        if self.on_demand is None and self.spot is None:
            raise KeyProblem((), "an offer needs a price. Add `on_demand`, `spot` or both.")
        return self


def check_types_differ(offers: Sequence[ListedOffer]) -> None:
    """Raise KeyProblem if a pool's `offers` has a type twice."""
    types = [offer.type for offer in offers]
    for index, name in enumerate(types):
        if name in types[:index]:
            raise KeyProblem(("offers", index, "type"), f"{name!r} is listed twice. Rename it.")
