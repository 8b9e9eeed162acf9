"""These helpers read a history from text, through the same flags as the command."""

import argparse
import json

import pytest

from burstlane.cli.commands.plan.history_options import add_history_arguments, read_options
from burstlane.model.errors import InputError
from burstlane.planner.history import read_history, summarise


def options(*flags):
    parser = argparse.ArgumentParser()
    add_history_arguments(parser)
    return read_options(parser.parse_args(flags))


class Reader:
    """Each method takes a file's content (text, bytes or JSON), or a tuple of them, then flags."""

    def __init__(self, folder):
        self.folder = folder

    def history(self, content, *flags):
        paths = []
        for number, each in enumerate(content if isinstance(content, tuple) else [content]):
            text = each if isinstance(each, str | bytes) else json.dumps(each)
            paths.append(self.folder / f"file{number}")
            paths[-1].write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_history(paths, options(*flags))

    def __call__(self, content, *flags):
        return summarise(self.history(content, *flags))

    def refusal(self, content, *flags):
        with pytest.raises(InputError) as refusal:
            self.history(content, *flags)
        return str(refusal.value)


def size(summary):
    return summary["gpu_jobs"], summary["gpu_hours"], summary["peak_gpus"]


def remarks(summary):
    return " ".join(summary["notes"] + summary["warnings"])
