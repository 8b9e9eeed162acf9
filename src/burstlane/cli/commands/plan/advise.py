"""The `advise` command works out what spot would cost for one job. It needs no server."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from burstlane.cli.output import print_json, print_table
from burstlane.economics import advice
from burstlane.economics.advice import Advice, Question
from burstlane.model.errors import InputError
from burstlane.model.units import (
    HOUR,
    MAX_DURATION_S,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
    parse_speed,
)

T = TypeVar("T")

MAX_RATE, MAX_NODES, MAX_PRICE = 60, 100_000, 1_000_000
MIN_RATE, MIN_TIME_S = 1e-9, 0.001
# A job that costs this many times its on-demand price does not finish in practice.
_HOPELESS = 1000


def advise_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe the job and the prices."""
    for flag, metavar, default, meaning in (
        ("--interruption-rate", "RATE", None, "interruptions per node-hour, like 0.06 or 6%%"),
        ("--checkpoint-time", "TIME", None, "how long one checkpoint stalls the job, like 90s"),
        ("--state-size", "SIZE", None, "the size of one checkpoint, like 40GB"),
        (
            "--write-speed",
            "SPEED",
            None,
            "how fast a checkpoint is written, like 500MB/s; with --state-size, "
            "it replaces --checkpoint-time",
        ),
        ("--restart-time", "TIME", "0s", "paid time from an interruption until work resumes"),
        ("--nodes", "N", "1", "nodes in the job; losing one interrupts all"),
        ("--duration", "TIME", "10h", "how long the job takes if nothing interrupts it"),
        ("--interval", "TIME", None, "judge this interval between checkpoints, not the best"),
        ("--spot-discount", "SHARE", "0.4", "how much less spot costs than on-demand"),
        (
            "--reserved-discount",
            "SHARE",
            "0.59",
            "how much less a reservation costs than on-demand",
        ),
        (
            "--on-demand-price",
            "PRICE",
            None,
            "the price of one node for an hour, to show costs as money",
        ),
    ):
        text = f"{meaning} (default: {default})" if default else meaning
        parser.add_argument(flag, metavar=metavar, default=default, help=text)


def advise(args: argparse.Namespace) -> None:
    """Print the checkpoint interval, the cost on each market, and the advice."""
    nodes = _read(args, "nodes", _nodes) or 1
    size = _read(args, "state_size", parse_size)
    price = _read(args, "on_demand_price", _price)
    question = _question(args, nodes, size)
    answer = advice.advise(question)
    best = advice.advise(dataclasses.replace(question, interval_s=None))
    on_demand = price * nodes * question.duration_s / HOUR if price else None
    if args.json:
        print_json(_as_json(question, answer, best, size, on_demand))
        return
    print_table(("checkpoints", _interval(answer, best)), _facts(question, answer, size))
    print()
    print_table(
        ("market", "of on-demand", "expected cost")[: 3 if on_demand else 2],
        [
            _cost_row(market, share, on_demand)
            for market, share in _shares(question, answer).items()
        ],
    )
    print(f"\n{_verdict(question, answer, best)}")


def _question(args: argparse.Namespace, nodes: int, size: int | None) -> Question:
    """Check the flags, and turn them into the question that `economics` answers."""
    rate = _read(args, "interruption_rate", _rate)
    if rate is None:
        raise InputError("Give --interruption-rate, in interruptions per node-hour, like 0.06.")
    checkpoint_s = _read(args, "checkpoint_time", _time)
    speed = _read(args, "write_speed", parse_speed)
    if checkpoint_s and speed:
        raise InputError("Give --checkpoint-time or --write-speed, not both.")
    if checkpoint_s is None:
        if not (size and speed):
            raise InputError(
                "Give --checkpoint-time, like 90s, or both a --state-size and a --write-speed "
                "above zero, like 40GB and 500MB/s."
            )
        checkpoint_s = size / speed
        if checkpoint_s > MAX_DURATION_S:
            raise InputError("One checkpoint would take over a year. Check --write-speed's unit.")
    return Question(
        rate=rate * nodes,
        checkpoint_s=checkpoint_s,
        restart_s=_read(args, "restart_time", parse_duration) or 0.0,
        duration_s=_read(args, "duration", _time) or 0.0,
        spot_price=1 - (_read(args, "spot_discount", _discount) or 0.0),
        reserved_price=1 - (_read(args, "reserved_discount", _discount) or 0.0),
        interval_s=_read(args, "interval", _time),
    )


def _read(args: argparse.Namespace, name: str, parse: Callable[[str], T]) -> T | None:
    """Parse a flag's value if it is given, and name the flag in any error."""
    text = getattr(args, name)
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise InputError(f"--{name.replace('_', '-')}: {error}") from None


def _number(text: str, fits: Callable[[float], bool], wanted: str) -> float:
    """Parse a number or a percentage that `fits`. `wanted` describes such a value in the error."""
    text = text.strip()[:100]
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and fits(value)):
        raise InputError(f"{text!r} is not {wanted}.")
    return value


def _rate(text: str) -> float:
    wanted = f"a rate. Give interruptions per node-hour, from 0 to {MAX_RATE}, like 0.06"
    rate = _number(text, lambda rate: 0 <= rate <= MAX_RATE, wanted)
    return rate if rate >= MIN_RATE else 0.0


def _discount(text: str) -> float:
    wanted = "a discount. Give a share from 0 to below 1, like 0.4 or 40%"
    return _number(text, lambda share: 0 <= share < 1, wanted)


def _nodes(text: str) -> int:
    wanted = f"a whole number from 1 to {MAX_NODES:,}"
    return int(_number(text, lambda nodes: 1 <= nodes <= MAX_NODES and nodes.is_integer(), wanted))


def _price(text: str) -> float:
    wanted = f"a price. Give a number above 0, up to {MAX_PRICE:,}, like 3.06"
    return _number(text, lambda price: 0 < price <= MAX_PRICE and "%" not in text, wanted)


def _time(text: str) -> float:
    if (seconds := parse_duration(text)) < MIN_TIME_S:
        raise InputError(f"{text[:100]!r} is too short. Give at least 1ms.")
    return seconds


def _shares(question: Question, answer: Advice) -> dict[str, float]:
    """Return the job's cost on each market, as a share of its cost on demand."""
    return {
        "on-demand": 1.0,
        "spot": answer.spot_cost,
        "spot, no checkpoints": answer.spot_cost_without_checkpoints,
        "reserved, always busy": question.reserved_price,
    }


def _as_json(
    question: Question, answer: Advice, best: Advice, size: int | None, on_demand: float | None
) -> dict[str, Any]:
    """Return what `--json` prints."""
    return {
        "interval_s": answer.interval_s if math.isfinite(answer.interval_s) else None,
        "best_interval_s": best.interval_s if math.isfinite(best.interval_s) else None,
        "checkpoint_s": question.checkpoint_s,
        "overhead_factor": answer.overhead_factor,
        "crossover_duty_cycle": answer.crossover_duty_cycle,
        "p_interrupted": answer.p_interrupted,
        "expected_interruptions": answer.interruptions,
        "paid_time": dataclasses.asdict(answer.paid_time),
        "bytes_written_per_hour": size and round(size * answer.checkpoints_an_hour),
        "markets": [
            {
                "market": market,
                "share_of_on_demand": share,
                "expected_cost": f"{share * on_demand:.2f}" if on_demand else None,
            }
            for market, share in _shares(question, answer).items()
        ],
        "verdict": _verdict(question, answer, best),
    }


def _interval(answer: Advice, best: Advice) -> str:
    if math.isinf(answer.interval_s):
        return "not needed: nothing interrupts"
    every = f"every {format_duration(answer.interval_s)}"
    return f"{every}, the best interval" if answer == best else every


def _facts(question: Question, answer: Advice, size: int | None) -> list[tuple[str, str]]:
    """Return the labelled figures about overhead, interruptions and storage traffic."""
    paid = answer.paid_time
    facts = [
        ("paid hours per useful hour", f"{answer.overhead_factor:#.6g}"),
        ("  writing checkpoints", f"{paid.writing:.1%} of paid time"),
        ("  lost work", f"{paid.lost:.1%}"),
        ("  restarts", f"{paid.restarting:.1%}"),
        (
            f"interrupted within {format_duration(question.duration_s)}",
            f"{answer.p_interrupted:.1%} of runs; {answer.interruptions:.3g} times in a mean run",
        ),
    ]
    if size:
        hourly = format_size(size * answer.checkpoints_an_hour)
        whole = format_size(size * question.duration_s / answer.interval_s)
        facts.append(("storage traffic", f"{hourly} an hour, {whole} in all"))
    return facts


def _cost_row(market: str, share: float, on_demand: float | None) -> tuple[str, ...]:
    if share > _HOPELESS:
        return (market, "never finishes", "-")[: 3 if on_demand else 2]
    return (market, f"{share:.1%}", *([f"{share * on_demand:,.2f}"] if on_demand else []))


def _verdict(question: Question, answer: Advice, best: Advice) -> str:
    """Say in a few sentences which market to use, and when reserving pays."""
    cost = min(answer.spot_cost, answer.spot_cost_without_checkpoints)
    if cost > _HOPELESS:
        words = ["Use on-demand: on spot this job would hardly ever finish."]
    elif cost >= 1:
        words = [f"Use on-demand: after interruptions, spot costs {cost:.0%} of its price."]
    elif answer.spot_cost < answer.spot_cost_without_checkpoints:
        every = format_duration(answer.interval_s)
        words = [f"Use spot and checkpoint every {every}: it saves {1 - cost:.0%} on on-demand."]
    else:
        words = [f"Use spot, without checkpoints: it saves {1 - cost:.0%} on on-demand."]
    if best.spot_cost < min(0.99 * cost, 1) and math.isfinite(best.interval_s):
        every = format_duration(best.interval_s)
        words.append(f"With a checkpoint every {every}, spot would save {1 - best.spot_cost:.0%}.")
    # Reserving has to beat the cheaper way to rent, which may be on-demand.
    duty_cycle = question.reserved_price / min(cost, 1)
    if duty_cycle < 1:
        words.append(f"Reserve GPUs that are busy more than {duty_cycle:.0%} of the time.")
    else:
        words.append("Reserving never wins at these prices.")
    return " ".join(words)
