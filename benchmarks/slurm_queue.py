"""What a long queue costs on a real Slurm: one look beside a bare `squeue`, and the time to rent.

    scripts/install-slurm.sh && .venv/bin/python -m benchmarks.slurm_queue

Needs root. The queue is of separate jobs that are opted in, of 100 names and 10 sizes, from a team
with no budget left. A look is all that the server does to read the cluster and compare it with its
records. The time to rent runs from `sbatch` of another team's job, which is due at once.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from burstlane.control.observe.native_jobs import NativeJobTracker
from burstlane.control.observe.native_records import known_jobs
from burstlane.control.timers import Timers
from burstlane.engines.slurm.engine import SlurmEngine
from burstlane.model.config.config import Config
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from tests.support.live import until
from tests.support.policy import fleet_of
from tests.support.slurm import USER, running_lab
from tests.support.slurm_site import Site, StrictLab

# The first looks adopt jobs, a hundred at a time, and are reported apart.
_LOOKS_TO_SETTLE = 12


class LongQueueLab(StrictLab):
    more_settings = "MaxJobCount=100000\n"
    # The lab's own settings go through the whole queue every second, which no large site does.
    scheduler = "sched_interval=60"


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that the work takes, and the CPU seconds of this process and its own."""

    def cpu_s() -> float:
        whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        return sum(sum(resource.getrusage(who)[:2]) for who in whose)

    began, used = time.perf_counter(), cpu_s()
    work()
    return time.perf_counter() - began, cpu_s() - used


def fill_queue(site: Site, jobs: int) -> None:
    def submit(size: int) -> None:
        options = f"--gres=gpu:1 -t5 -Avision -D{site.work} -o/dev/null --mem={100 + size}M"
        loop = f"for n in $(seq {jobs // 10}); do sbatch -Q {options} -Jjob$((n % 100)) --wrap=true"
        site.lab.run("bash", "-ec", f"{loop}; done", user=USER)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(submit, range(10)))


def compare_looks(site: Site, config: Config, rounds: int) -> None:
    engine, tracker = (
        SlurmEngine("home", config, site.folder, "0"),
        NativeJobTracker("home", Timers()),
    )
    rented = {"london": config.pools["london"]}
    fleet = fleet_of(config.model_copy(update={"pools": rented}))
    state, news = State(type(fleet)(config, {}, fleet.offers)), []

    def look() -> None:
        engine._fresh_until = 0  # It would otherwise spare a busy controller, and not ask.
        known, survey = known_jobs(state, "home"), engine.survey([])
        news.extend(tracker.compare(engine, survey, state.fleet, known, [], time.time()))
        engine.tidy([])

    looks, bare = [], []
    for index in range(_LOOKS_TO_SETTLE + rounds):
        looks.append(timed(look))
        while news:
            apply(state, news.pop(0))
        if index >= _LOOKS_TO_SETTLE:
            bare.append(timed(lambda: site.lab.run("squeue")))
    print(f"The first look: {looks[0][0]:.2f} s. Workloads made: {len(state.workloads):,}.")
    for index, measure in enumerate(("elapsed", "CPU")):
        ours = statistics.median(pair[index] for pair in looks[_LOOKS_TO_SETTLE:])
        theirs = statistics.median(pair[index] for pair in bare)
        print(f"{measure}: squeue {theirs:.3f} s, a look {ours:.3f} s, {ours / theirs:.1f} times")


def time_to_rent(site: Site) -> float:
    began = time.monotonic()
    job = site.sbatch("true", "--account=nlp-lab")
    until(site.client.nodes, timeout=120, every=0.1)
    took_s = time.monotonic() - began
    site.lab.run("scancel", job)
    until(lambda: not site.client.nodes(), timeout=120, every=0.5)
    return took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with running_lab(LongQueueLab) as lab:
        site = Site(lab)
        try:
            config = site.config(teams={"vision": {"budget": 0}, "language": {}})
            site.fill_home()
            fill_queue(site, args.jobs)
            compare_looks(site, Config.model_validate(config), args.rounds)
            site.up(config)
            until(
                lambda: len(site.client.workloads()) >= min(args.jobs, 1000), timeout=300, every=5
            )
            times = [time_to_rent(site) for _ in range(args.rounds)]
            usual_s, most_s = statistics.median(times), max(times)
            print(f"From sbatch to a rent: median {usual_s:.1f} s, at most {most_s:.1f} s")
        finally:
            site.close()


if __name__ == "__main__":
    main()
