"""Writes the recommended option as a starting `burstlane.yaml`."""

import math
import textwrap
from typing import Any

import yaml

from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.replay.policies import CLOUD, policy_for
from burstlane.planner.report import answer

_BUDGET_HEADROOM = 1.5
_COMMENTS = {
    "pools": "`local` and `sandbox` rehearse on this machine, and cost nothing. To go live, name "
    "your own engine and cloud. Leave out `on_prem` for capacity that is reserved in a cloud.",
    "lanes": "The first match wins. `delay_cost` is what an hour of one job's delay is worth: "
    "raise it to wait less and rent more. No job waits for home longer than `max_wait`.",
    "datasets": "Correct these paths, and name each dataset in the workloads that read it.",
    "teams": "A budget is burst spend per calendar month: here, half as much again as the team's "
    "busiest month in the replay.",
}


def as_config(plan: CapacityPlan) -> str:
    """Return the config's text, with a cap and budgets that follow from the replay."""
    option, outcome, given = plan.recommended.option, plan.recommended.outcome, plan.search.given
    policy = policy_for(option, plan.search.work, given)
    introduction = f"Written by `burstlane plan`. {answer.headline(plan)}"
    if option.owned > given.gpus_per_node and option.owned % given.gpus_per_node:
        introduction += " The owned pool is rounded up to whole nodes."
    comments = _COMMENTS if option.market else {"pools": "To go live, name your own engine."}
    if not plan.prices_delay:
        comments = comments | {"lanes": "The first match wins."}
    if option.market:
        if given.max_gpus is None:
            policy["pools"][CLOUD]["max_gpus"] = outcome.peak_rented_gpus
        for name, team in policy["teams"].items():
            team["budget"] = _rounded_up(outcome.busiest_month.get(name, 0) * _BUDGET_HEADROOM)
    if option.market == "spot":
        introduction += " Only workloads with `checkpoint: auto` go to spot."
    sections = [
        _comment(comments.get(key, "")) + _yaml({key: section}) for key, section in policy.items()
    ]
    return "\n".join([_comment(introduction), *sections])


def _rounded_up(amount: float) -> int:
    """Round an amount up to two significant figures."""
    step = 10 ** max(len(str(math.ceil(amount))) - 2, 0)
    return int(math.ceil(amount / step) * step)


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 96))


def _yaml(section: dict[str, Any]) -> str:
    """Return a section as YAML. Inner lists and mappings of plain values go on one line."""
    node = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(section)
    _choose_styles(node, depth=0)
    return str(yaml.serialize(node, width=120))


def _choose_styles(node: yaml.Node, depth: int) -> None:
    if isinstance(node, yaml.CollectionNode):
        node.flow_style = depth >= 4 or (depth == 3 and not _holds_mappings(node))
        for item in node.value:
            _choose_styles(item[1] if isinstance(item, tuple) else item, depth + 1)


def _holds_mappings(node: yaml.CollectionNode) -> bool:
    return any(isinstance(item, yaml.MappingNode) for item in node.value)
