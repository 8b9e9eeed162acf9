"""Submit to running for a job whose node has its `requirements` and `inputs`, and one with none.

    python -m benchmarks.cached_start

The hub, the package index and a real S3 server are on loopback.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from burstlane.client._api import Api
from tests.support.hub import running_hub
from tests.support.live import Live
from tests.support.policy import home
from tests.support.researchers_day import services_beside
from tests.support.s3 import running_s3, s3_environment

TARGET_S = 1
MODEL_MB = 200


def seconds_to_start(live, name, keys):
    marker = live.folder / f"{name}.started"
    file = live.write(name, run=f"touch {marker}", **keys)
    began = time.time()
    live.wait(live.client.submit(file)["id"])
    return marker.stat().st_mtime - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--objects", type=int, default=1000, help="in the bucket's prefix")
    args, load = parser.parse_args(), os.getloadavg()[0]
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_s3() as port,
        running_hub() as hub,
        services_beside(Path(scratch), port) as services,
    ):
        shards = {f"model-{n}.safetensors": os.urandom(MODEL_MB * 10**6 // 4) for n in range(4)}
        hub.push("lab/large", shards)
        for number in range(args.objects):
            services.bucket.put(f"corpus/{number}.txt", os.urandom(1000))
        both = {
            "requirements": [f"--index-url {services.index_url}", "scoring"],
            "inputs": {"model": "hf://lab/large", "corpus": f"{services.bucket.url}/corpus"},
        }
        live = Live(Path(scratch))
        try:
            live.up(pools={"home": home()}, **services.config | {"hub": hub.url})
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
                Api(live.client).put(f"/secrets/default/{name}", {"value": s3_environment(0)[name]})
            seconds_to_start(live, "warm-up", {})
            first = seconds_to_start(live, "first", both)
            rounds = [
                (seconds_to_start(live, f"bare-{n}", {}), seconds_to_start(live, f"next-{n}", both))
                for n in range(args.rounds)
            ]
        finally:
            live.close()
    bare, cached = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"A model of {MODEL_MB} MB, {args.objects:,} objects and one package; load {load:.1f}.")
    print(f"Seconds from submitting to running, as medians of {args.rounds}:")
    print(f"{'with neither':20}{bare:8.2f}\n{'the first with both':20}{first:8.2f}")
    verdict = "met" if cached - bare <= TARGET_S else "NOT met"
    print(
        f"{'each later one':20}{cached:8.2f}{cached - bare:+8.2f}  target of {TARGET_S} s {verdict}"
    )


if __name__ == "__main__":
    main()
