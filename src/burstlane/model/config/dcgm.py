"""This module defines where the figures of NVIDIA's DCGM exporter are read for a cluster."""

from typing import Annotated

from pydantic import Field

from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Variable


class DcgmSource(Section):
    """A Prometheus that scrapes the DCGM exporters of one cluster."""

    url: Annotated[str, Field(pattern=r"^https?://[^\s/@?#]{1,300}(/[^\s?#]{0,300})?$")]
    """The address of Prometheus, or of anything that has its query API."""
    secret: Variable | None = None
    """The name of the server's secret that is sent as a bearer token."""
    labels: dict[Variable, Annotated[str, Field(max_length=200)]] = Field(
        default_factory=dict, max_length=20
    )
    """Only series with these labels count. Give them if it scrapes more than one cluster."""
