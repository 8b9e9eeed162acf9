"""This module saves what Lightning has logged so far in an epoch, which it does not save itself.

Early stopping, schedulers and the choice of the best model may all go by an epoch's mean.
"""

from __future__ import annotations

from typing import Any

import torch
from torchmetrics import Metric

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "metric_attribute"),
)


def save(trainer: Any) -> dict[str, Any]:
    return {
        "latest": {name: dict(getattr(trainer._logger_connector, name)) for name in _LATEST},
        "logged": [
            _logged(result)
            for result in trainer.fit_loop.epoch_loop._results.values()
            if result.meta.on_epoch and not result.has_reset and result.meta.sync.group is None
        ],
        "metrics": {name: _totals(metric) for name, metric in _metrics(trainer).items()},
    }


def load(trainer: Any, saved: dict[str, Any]) -> None:
    """Log the saved metrics again, and give them the totals that they had."""
    device, metrics = trainer.strategy.root_device, _metrics(trainer)
    for name, totals in saved["metrics"].items():
        if name in metrics:
            _set_totals(metrics[name], totals, device)
    results = trainer.fit_loop.epoch_loop._results
    results.dataloader_idx = None
    for logged in saved["logged"]:
        options, totals = logged["options"], logged["totals"]
        value = torch.zeros((), device=device) if totals else metrics[options["metric_attribute"]]
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
        if totals:
            _set_totals(results[f"{options['fx']}.{options['name']}"], totals, device)
    for name, values in saved["latest"].items():
        setattr(
            trainer._logger_connector,
            name,
            {key: _on(device, value) for key, value in values.items()},
        )


def _metrics(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if isinstance(module, Metric)}


def _logged(result: Any) -> dict[str, Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in _OPTIONS}
    options["reduce_fx"] = meta.reduce_fx.__name__
    options.update(sync_dist=meta.sync.should, rank_zero_only=meta.sync.rank_zero_only)
    return {"options": options, "totals": _totals(result) if result.is_tensor else None}


def _totals(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _set_totals(metric: Any, totals: dict[str, Any], device: Any) -> None:
    for name, value in totals.items():
        setattr(metric, name, _on(device, value))
    metric._computed = None


def _on(device: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_on(device, item) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
