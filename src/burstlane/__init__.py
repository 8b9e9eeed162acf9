"""Keep steady AI work on the GPUs you own and burst the peaks to the cloud."""

__version__ = "0.2.0"
