"""The `completion` command prints a shell's script, which calls it again for the next word."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress

from burstlane.cli.main import COMMANDS, parser_of
from burstlane.cli.output import print_json
from burstlane.model.errors import BurstlaneError

_TAKE_A_WORKLOAD = ("logs", "wait", "cancel", "outputs", "why", "trials", "show")
_SCRIPTS = {
    "bash": """\
_burstlane() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do COMPREPLY+=("$word"); done \\
        < <(burstlane completion bash -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _burstlane burstlane
""",
    "zsh": """\
_burstlane() {
    local -a found
    found=(${(f)"$(burstlane completion zsh -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit; }
compdef _burstlane burstlane
""",
    "fish": """\
function __burstlane
    set -l current (commandline -ct)
    burstlane completion fish -- (commandline -opc)[2..] "$current" 2>/dev/null | string match '?*'
    or __fish_complete_path "$current"
end
complete -c burstlane -f -a '(__burstlane)'
""",
}


def completion_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(command=[])
    parser.add_argument("shell", choices=_SCRIPTS, help="the shell to print a script for")
    parser.epilog = 'In ~/.bashrc: eval "$(burstlane completion bash)"'


def completion(args: Namespace) -> None:
    if args.command:
        *before, begun = args.command
        for word in sorted(
            {candidate for candidate in _candidates(before, begun) if candidate.startswith(begun)}
        ):
            print(word)
    elif args.json:
        print_json({"script": _SCRIPTS[args.shell]})
    else:
        print(_SCRIPTS[args.shell], end="")


def _candidates(before: list[str], begun: str) -> Iterable[str]:
    """Return the words that may follow `before`. With none, the shell offers file names."""
    if not before:
        return COMMANDS
    if before[0] not in COMMANDS or "--" in before:
        return ()
    parser = parser_of(before[0])
    for word in before[1:]:
        parser = subcommands(parser).get(word, parser)
    options = {name: action for action in parser._actions for name in action.option_strings}
    if (last := options.get(before[-1])) and last.nargs != 0:
        return map(str, last.choices or ())
    if begun.startswith("-"):
        return (name for name, action in options.items() if action.help != argparse.SUPPRESS)
    if before[0] in _TAKE_A_WORKLOAD:
        return _live_workloads()
    positionals = (action for action in parser._actions if not action.option_strings)
    choices = [str(choice) for action in positionals for choice in action.choices or ()]
    return choices if set(choices).isdisjoint(before[1:]) else ()


def subcommands(parser: ArgumentParser) -> dict[str, ArgumentParser]:
    """Return the parser of each of a command's sub-commands, by name."""
    found = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return next((dict(action.choices) for action in found), {})


def _live_workloads() -> list[str]:
    from burstlane.client import Client

    with suppress(BurstlaneError, OSError):
        return [workload["name"] for workload in Client().workloads()]
    return []
