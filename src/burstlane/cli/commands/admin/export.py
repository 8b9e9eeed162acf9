"""`export` writes Terraform that sets up each cloud, or units that run burstlane under systemd."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from pkgutil import resolve_name

from burstlane.cli.commands.admin.systemd import systemd_units
from burstlane.cli.embedded import config_file, own_home
from burstlane.cli.output import print_json
from burstlane.clouds.registry import real_providers
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.operations.config_file import read_config


def export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", choices=("terraform", "systemd"), help="the format to write")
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
        metavar="FOLDER",
        help="the folder to write to (default: terraform, or systemd)",
    )
    parser.add_argument("--force", action="store_true", help="replace files that differ")
    parser.epilog = "For systemd, the words after `--` are the flags of `burstlane server`."
    parser.set_defaults(command=[])


def export(args: Namespace) -> None:
    """Write the files. This calls no cloud, and needs neither their SDKs nor a server."""
    home, folder = own_home(), args.output or Path(args.what)
    file = config_file(home, args.config)
    config = read_config(file)
    if args.what == "systemd":
        units = systemd_units(config, file, home.path, args.command)
        files = {folder / name: text for name, text in units.items()}
        advice = [
            f"Wrote {folder}. Read it, copy its files to /etc/systemd/system, and run "
            f"`sudo systemctl enable --now {' '.join(units)}`."
        ]
    elif args.command:
        raise InputError("Only `export systemd` takes words after `--`. Remove them.")
    else:
        files = _terraform(config, folder)
        advice = [
            f"Wrote {folder / cloud}. Read it, then run `terraform init` and `apply` there."
            for cloud in dict.fromkeys(path.relative_to(folder).parts[0] for path in files)
        ]
    _write(files, force=args.force)
    print_json({"files": sorted(map(str, files))}) if args.json else print("\n".join(advice))


def _terraform(config: Config, folder: Path) -> dict[Path, str]:
    writers = {name: known.terraform for name, known in real_providers().items() if known.terraform}
    in_use = {pool.cloud for pool in config.pools.values()}
    clouds = [cloud for cloud in writers if cloud in in_use]
    if not clouds:
        raise InputError(f"No pool is on {', '.join(writers)}. Add one with `cloud` and `region`.")
    files: dict[Path, str] = {}
    for cloud in clouds:
        written = resolve_name(writers[cloud])(config)
        files |= {folder / cloud / name: text for name, text in written.items()}
    return files


def _write(files: dict[Path, str], *, force: bool) -> None:
    changed = [
        path for path, text in files.items() if path.exists() and path.read_bytes() != text.encode()
    ]
    if changed and not force:
        raise InputError(
            f"{changed[0]} differs from what would be written, and may hold your own changes. "
            "Add --force, or name another folder with -o."
        )
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
