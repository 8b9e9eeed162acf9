"""`export terraform` writes the Terraform that sets up each cloud for the config's pools."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from pkgutil import resolve_name

from burstlane.cli.embedded import config_file, own_home
from burstlane.cli.output import print_json
from burstlane.clouds.registry import real_providers
from burstlane.model.errors import InputError
from burstlane.operations.config_file import read_config


def export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", choices=("terraform",), help="the format to write")
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        help="the config file (default: ./burstlane.yaml, or the last one used)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("terraform"),
        metavar="FOLDER",
        help="the folder to write to (default: terraform)",
    )
    parser.add_argument("--force", action="store_true", help="replace files that differ")


def export(args: Namespace) -> None:
    """Write each cloud's files. This calls no cloud, and needs neither their SDKs nor a server."""
    config = read_config(config_file(own_home(), args.config))
    writers = {name: known.terraform for name, known in real_providers().items() if known.terraform}
    in_use = {pool.cloud for pool in config.pools.values()}
    clouds = [cloud for cloud in writers if cloud in in_use]
    if not clouds:
        raise InputError(f"No pool is on {', '.join(writers)}. Add one with `cloud` and `region`.")
    files: dict[Path, str] = {}
    for cloud in clouds:
        written = resolve_name(writers[cloud])(config)
        files |= {args.output / cloud / name: text for name, text in written.items()}
    changed = [
        path for path, text in files.items() if path.exists() and path.read_bytes() != text.encode()
    ]
    if changed and not args.force:
        raise InputError(
            f"{changed[0]} differs from what would be written, and may hold your own changes. "
            "Add --force, or name another folder with -o."
        )
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    if args.json:
        return print_json({"files": sorted(map(str, files))})
    for cloud in clouds:
        print(f"Wrote {args.output / cloud}. Read it, then run `terraform init` and `apply` there.")
    return None
