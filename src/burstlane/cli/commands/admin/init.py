"""The `init` command writes a first config, from what this machine has."""

import json
import os
import re
import shutil
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from burstlane.cli import embedded
from burstlane.cli.output import plain, print_json, write_new
from burstlane.engines.machine import detect_gpus
from burstlane.engines.slurm.accounts import read_accounts
from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.yaml.documents import only_tree
from burstlane.storage.text_files import read_text

_SLURM_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_NOT_FOUND = {
    "slurm": "No Slurm is set up here. Run this on a login node, or set SLURM_CONF.",
    "kubernetes": "No kubeconfig with a context is here. Set KUBECONFIG.",
}
_CLUSTER = """\
# `burstlane check` validates this file, and `burstlane up` loads it.
currency: USD
mode: observe                # only meters the cluster; `enforce` also places work

# server:                    # `enforce` needs a store that every node can reach
#   store: /shared/burstlane # or s3://, gs://, az://

pools:
{pool}    on_prem: true            # leave out for a cluster in a cloud
    # country: GB            # tiers such as uk-only need it
    gpu_hour_cost: 0.90      # for chargeback

lanes:                       # the first that matches says where work may go
  - name: default
    pools: [home]
    delay_cost: 3.00         # what one job's hour of delay is worth; more means less waiting

teams:                       # each budget is burst spend per calendar month
{teams}"""


def init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default=embedded.CONFIG_NAME,
        metavar="FILE",
        help="the file to write (default: burstlane.yaml)",
    )
    parser.add_argument(
        "--engine",
        choices=("local", *_NOT_FOUND),
        default="local",
        help="what runs work on the GPUs that you own (default: local, which is this machine)",
    )


def init(args: Namespace) -> None:
    """Write a config for the chosen engine, and mention any other cluster that is found here."""
    gpus = _gpus_here()
    clusters = {"slurm": _slurm(), "kubernetes": _kubernetes()}
    found = {engine: settings for engine, settings in clusters.items() if settings is not None}
    if args.engine == "local":
        # A kubeconfig may well be production's, so nothing that is found is used unasked.
        offered = "".join(
            f"  # Found here. To start from it: burstlane init --engine {engine}\n"
            + re.sub(r"(?m)^  ", "  # ", _pool(engine, engine, settings))
            + "\n"
            for engine, settings in found.items()
        )
        text = local_config().replace("  rehearsal:", f"{offered}  rehearsal:")
    elif args.engine in found:
        accounts = _slurm_accounts() if args.engine == "slurm" else []
        settings = found[args.engine] | ({"accounts": True} if accounts else {})
        teams = "".join(f"  {json.dumps(name)}: {{budget: 100}}\n" for name in accounts)
        pool = _pool("home", args.engine, settings)
        text = _CLUSTER.format(pool=pool, teams=teams or "  default: {budget: 100}\n")
    else:
        raise InputError(_NOT_FOUND[args.engine])
    write_new(args.file, text)
    if args.json:
        return print_json(
            {"path": str(Path(args.file).absolute()), "gpus": gpus or None, **clusters}
        )
    print(f"GPUs here: {gpus or 'none'}.")
    for engine, settings in found.items():
        hint = "" if engine == args.engine else f" To start from it, add --engine {engine}."
        print(plain(f"Found {engine}: {json.dumps(settings)}.{hint}"))
    return print(f"Wrote {args.file}. Edit it, then: burstlane up -c {args.file}")


def local_config() -> str:
    """Return a config with this machine as home, and a rehearsal pool."""
    text = files("burstlane.cli.commands.admin").joinpath("first-config.yaml").read_text()
    return text.replace("FOUND", _gpus_here() or "none")


def _gpus_here() -> str:
    return ", ".join(f"{kind.model}:{len(devices)}" for kind, devices in detect_gpus().items())


def _pool(name: str, engine: str, settings: dict[str, object]) -> str:
    keys = "".join(f"      {key}: {json.dumps(value)}\n" for key, value in settings.items())
    return f"  {name}:\n    engine: {engine}\n    {engine}:\n{keys}"


def _slurm() -> dict[str, object] | None:
    """Return the settings of the Slurm cluster here, with its GPU partitions, or None.

    sinfo is run only if there is a slurm.conf. Without one it would go looking in the DNS.
    """
    named = os.environ.get("SLURM_CONF")
    if not shutil.which("sinfo") or not (
        named or any(Path(path).exists() for path in _SLURM_FILES)
    ):
        return None
    settings, listing = SlurmSettings(timeout=5), ""
    with suppress(BurstlaneError):  # It is set up, even if it does not answer now.
        listing = SlurmCommands(settings).run("sinfo", "--noheader", "--format=%R|%G")
    rows = (line.partition("|") for line in listing.splitlines())
    partitions = {name for name, _, gres in rows if "gpu" in gres} - {settings.burst_partition}
    found: dict[str, object] = {"partitions": sorted(partitions)}
    return found | ({"conf": str(Path(named).absolute())} if named else {})


def _slurm_accounts() -> list[str]:
    """Return the cluster's top-level accounts that have users, and whose names suit a team."""
    with suppress(BurstlaneError):  # Teams can be added once slurmdbd answers.
        accounts = read_accounts(SlurmCommands(SlurmSettings(timeout=20))).top_accounts()
        return [name for name in accounts if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,62}", name)]
    return []


def _kubernetes() -> dict[str, object] | None:
    """Return the settings of the kubeconfig's cluster, or None.

    Only the file is read: no cluster is called, and no credential plug-in is run.
    """
    for name in filter(None, os.environ.get("KUBECONFIG", "~/.kube/config").split(os.pathsep)):
        file = Path(name).expanduser().absolute()
        with suppress(BurstlaneError, OSError, LookupError, TypeError, AttributeError):
            data = only_tree(read_text(file), name).data
            context = data.get("current-context") or data["contexts"][0]["name"]
            return {"kubeconfig": str(file), "context": context}
    return None
