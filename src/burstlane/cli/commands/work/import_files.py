"""The `import` command turns another tool's file into a workload file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from burstlane.cli.output import note, plain, print_json, write_new
from burstlane.formats.importers.convert import convert
from burstlane.storage.text_files import read_text


def import_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a SkyPilot or dstack file that describes a task or a service"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the workload to this file (default: print it)"
    )


def import_(args: Namespace) -> None:
    imported = convert(read_text(Path(args.file)), args.file)
    if args.output:
        write_new(args.output, imported.text)
    if args.json:
        return print_json({"from": imported.tool, "text": imported.text, "notes": imported.notes})
    for remark in imported.notes:
        note(plain(remark))
    if args.output:
        return print(f"Wrote {args.output}. Try it: burstlane submit --dry-run {args.output}")
    return print(imported.text, end="")
