"""This module prints a plan in the terminal."""

import shutil
import textwrap
from collections.abc import Iterable

from burstlane.cli.output import plain, print_table
from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.report import answer, tables

_GROUPS_SHOWN = 12
_WIDEST_TEXT = 100


def print_plan(plan: CapacityPlan, *, has_report: bool) -> None:
    """Print the plan. The answer comes last, where a terminal leaves it in view."""
    _heading("Assumed")
    rows = [
        [f"{entry['group']}: {entry['key']}" if entry["group"] else entry["flag"], *shown]
        for entry in plan.search.given.listing()
        for shown in [(entry["text"], entry["source"])]
    ]
    print_table(["Setting", "Value", "Source"], rows)
    if asked := [f"{flag}: {question}" for question, flag in answer.questions(plan)]:
        _heading("Open questions (answer with these flags, or for each team in --assume FILE)")
        _print_sentences(asked)

    _heading("Who should burst")
    _print_groups(plan)

    _heading("How sure this is")
    _print_sentences(answer.confidence(plan))
    print()
    print_table(*tables.sensitivities(plan))

    if plan.fixed_waits:
        floor = plan.bursting.option
        _heading(f"Cost against delay ({floor.owned:,} owned, the rest {floor.market})")
        print_table(*tables.ways_to_wait(plan, gap=""))

    if plan.search.work.has_real_jobs:
        _heading("Who bears the delay, on this plan")
        print_table(*tables.waits_by_size(plan, gap=""))

    _heading("Options, replayed through the production policy")
    _print_options(plan)
    print()
    _print_sentences([answer.duty_cycle_in_words(plan), answer.floors(plan)])
    _print_sentences(f"Note: {caveat}" for caveat in answer.caveats(plan))

    _heading(answer.headline(plan))
    _print_sentences(answer.reasons(plan))
    if not has_report:
        print("\nFor a page with charts, add --report plan.html.")


def _print_options(plan: CapacityPlan) -> None:
    """Print the report's table of options, shortened to fit a terminal."""
    table = tables.options(plan, gap="")
    short = {"GPUs owned": "Own", "Per GPU-hour": "GPU-hour", "Cost a month": "A month"}
    short |= {"Interruptions": "Reclaims", "Lost work": "Lost", "Wait p95": "p95"}
    rows = [
        [
            ("> " if result is plan.recommended else "  ")
            + label.removesuffix(" with fallback").removesuffix(", where allowed")
            + ("*" if result.option.what_if else ""),
            *rest,
        ]
        for result, (label, *rest) in zip(plan.results, table.rows, strict=True)
    ]
    print_table(["", *(short.get(name, name) for name in table.header[1:])], rows)
    what_if = (
        f" * Only {tables.WHAT_IF}."
        if any(result.option.what_if for result in plan.results)
        else ""
    )
    print(f"  The last three columns are a month's. Spot falls back to on-demand.{what_if}")


def _print_groups(plan: CapacityPlan) -> None:
    assessments, rows = plan.search.assessments, []
    for assessment in assessments[:_GROUPS_SHOWN]:
        should_burst, reason = answer.group_verdict(plan, assessment)
        share = wording.share(assessment.gpu_hours / plan.search.work.demand.hours)
        rows.append([assessment.name, share, "burst" if should_burst else "stay home", reason])
    print_table([plan.search.given.by.capitalize(), "Work", "Verdict", "Why"], rows)
    if rest := assessments[_GROUPS_SHOWN:]:
        print(f"and {len(rest):,} more, in --report and --json")


def _heading(text: str) -> None:
    print(f"\n{text}\n{'-' * min(len(text), _WIDEST_TEXT)}")


def _print_sentences(sentences: Iterable[str]) -> None:
    width = min(shutil.get_terminal_size((_WIDEST_TEXT, 24)).columns, _WIDEST_TEXT)
    for sentence in sentences:
        print(textwrap.fill(plain(sentence), width, break_on_hyphens=False))
