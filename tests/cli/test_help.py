"""These tests check that `--help` leaves no command and no argument unexplained."""

from argparse import PARSER

import pytest

from burstlane.cli.completion import subcommands
from burstlane.cli.main import COMMANDS, GROUPS, main, parser_of


def test_every_command_is_listed_once_under_its_groups_heading(capsys):
    assert main(["--help"]) == 0
    sections = [part.splitlines() for part in capsys.readouterr().out.split("\n\n")]
    listed = {heading: [row.split()[0] for row in rows] for heading, *rows in sections if rows}
    assert listed == {heading: list(commands) for heading, commands in GROUPS.items()}
    assert sum(map(len, listed.values())) == len(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_help(name):
    command = parser_of(name)
    for parser in (command, *subcommands(command).values()):
        assert parser.description in " ".join(parser.format_help().split())
        arguments = [action for action in parser._actions if action.nargs != PARSER]
        assert [action.dest for action in arguments if not action.help] == []
