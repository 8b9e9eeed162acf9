"""`check` validates a file, and `schema` prints the JSON Schema of a file format."""

import tempfile
from argparse import ArgumentParser, Namespace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from burstlane.cli import embedded
from burstlane.cli.output import note, print_json
from burstlane.client._uploads import check_requirements, workdir_in
from burstlane.control.adapters import connect
from burstlane.formats.sbatch.options import is_batch_script
from burstlane.model.config.config import Config
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.tree import read_trees
from burstlane.operations.config_file import read_config
from burstlane.operations.intake.submissions import read_stages
from burstlane.storage.text_files import read_text

_FORMATS: dict[str, type[Section]] = {"config": Config, "workload": WorkloadSpec}


def check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a config or a workload file")
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        help="check the workload's teams, datasets and tiers against this config",
    )


def check(args: Namespace) -> None:
    """Validate a config or a workload file without a server, and print any warnings."""
    file, warnings = Path(args.file), []
    text = read_text(file)
    kind = "workload" if is_batch_script(text, args.file) else _format_of(text, file)
    if kind == "config":
        config = read_config(file)
        warnings = list(config.warnings())
        if all(not (pool.shared or pool.is_real_cloud) for pool in config.pools.values()):
            with tempfile.TemporaryDirectory() as scratch:
                connect(config, Path(scratch), "check")
    else:
        against = embedded.config_file(embedded.own_home(), args.config)
        stages = read_stages(text, args.file, read_config(against) if against else None)
        folder = workdir_in(text, args.file, None, file.parent) or file.parent
        check_requirements((stage.spec.model_dump(mode="json") for stage in stages), folder)
        warnings = [warning for stage in stages for warning in stage.warnings]
    for warning in warnings:
        note(f"warning: {warning}")
    if args.json:
        print_json({"file": args.file, "kind": kind, "valid": True, "warnings": warnings})
    else:
        print(f"{args.file} is a valid {kind} file.")


def _format_of(text: str, file: Path) -> str:
    """Return `config` or `workload`, going by the file's keys, or else by its name."""
    keys = {
        key
        for tree in read_trees(text, str(file))
        if isinstance(tree.data, dict)
        for key in tree.data
    }
    known = [key for model in _FORMATS.values() for key in model.model_fields]
    keys = {close for key in list(keys)[:100] for close in get_close_matches(key[:100], known, 1)}
    as_config, as_workload = (len(keys & model.model_fields.keys()) for model in _FORMATS.values())
    if as_config == as_workload:
        return "config" if "burstlane" in file.name or keys == {"datasets"} else "workload"
    return "config" if as_config > as_workload else "workload"


def schema_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("format", choices=_FORMATS, help="the file format whose schema is printed")


def schema(args: Namespace) -> None:
    print_json(schema_of(args.format))


def schema_of(name: str) -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | _FORMATS[name].model_json_schema()
