"""A strict script stops at its first failure. for_jobs/strict.sh does what a shell can of that.

For what no trap can see, calls are added to the script, on the same line: a pipeline that is a
condition, a reader that leaves early, a list like `a && b`, and background jobs with their `wait`.
A declaration like `export X=$(a)`, which hides the status of `a`, is split in two.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from burstlane.model.workload.shell import PLAIN_SHELL
from burstlane.supervisor.preparation.commands import TOOLKIT

# A position in the script, and the text to put there.
_Addition = tuple[int, str]

# The parts of a script in which `|`, `&` and `;` are not operators.
_INERT = re.compile(
    r"""
      \\.
    | \$'(?:\\.|[^'\\])*+'?
    | '[^']*+'?
    | "(?:\\.|\$\((?:[^()"']|"(?:\\.|[^"\\])*+"|'[^']*+')*+\)|[^"\\])*+"?
    | `(?:\\.|[^`\\])*+`?
    | \$\{[^}]*+\}?
    | \(\(.*?(?:\)\)|\Z)
    | \[\[\s.*?(?:\s\]\]|\Z)
    | (?<![^\s;&|(])(?P<comment>\#[^\n]*+)
    | <<< | [<>]& | &> | >\|
    | <<-?[ \t]*+['"\\]?(?P<word>[\w.-]++)(?![^\n]*<<).*?\n\t*+(?P=word)(?=\n|\Z)
    | (?P<unended><<.*)
    """,
    re.VERBOSE | re.DOTALL,
)
_SUBSTITUTION = re.compile(r"""(?<!\\)\$\((?:[^()"']|"(?:\\.|[^"\\])*+"|'[^']*+')*+\)""")
_CASE_PATTERN = re.compile(r"((?:\bcase\s++\S++\s++in\s|;;&?|;&)\s*+)(?!esac\b)(\(?[^()\n;]*+\))")
_INNERMOST_GROUP = re.compile(r"\([^(){}]*+\)|\{[^(){}]*+\}")
_PIPE = r"(?<!\|)\|(?!\|)&?\s*+"
_LEAVES_EARLY = r"(?=head(?![\w.=/-])|[ef]?grep\s(?:[^|&;()\n]*\s)?-(?:[a-zA-Z]*[qm]|-quiet|-max))"
_EARLY_READER = re.compile(_PIPE + _LEAVES_EARLY)
_PIPE_IN_A_CONDITION = re.compile(
    rf"{_PIPE}(?!(?:for|select|case)\b)[^|&;()\n]++(?=&&|\|\||[;\n]\s*+(?:then|do)\b)"
    rf"|{_PIPE}{_LEAVES_EARLY}[^|&;()\n]++(?=\))"
)
_KEYWORDS = r"(?:(?:if|elif|while|until|then|do|else|\{)[ \t]++)*+"
_COMMAND_START = rf"(?:^|[;&|(\n])[ \t]*+{_KEYWORDS}"
_NEGATION = re.compile(rf"{_COMMAND_START}!\s(?=(?:[^|&;(){{}}\n]|\|(?!\|))++\Z)", re.MULTILINE)
_LONGEST_NEGATED = 1000
_BACKGROUND = re.compile(r"(?<![&|;])&(?!&)")
_BACKGROUND_PIPELINE = re.compile(
    rf"(?:^|(?<!\|)&)\s*+{_KEYWORDS}(?!(?:done|fi|esac)\b)"
    r"(?=[^|&(){}]*+\|(?:\|&?|[^&(){}]|(?<=\|)&)*+&(?!&))"
)
_BARE_WAIT = re.compile(rf"{_COMMAND_START}(?=wait[ \t]*+(?:[;\n)]|&&|\|\||\Z))")
_MODULE_PATH = re.compile(
    rf"{_COMMAND_START}(?:(?:export|env|exec|time|(?!PYTHONPATH=)\w++=[^\s;&|()]*+)[ \t]++)*+"
    r"PYTHONPATH=(?:\$\([^()]*+\)|[^\s;&|()<>])++(?!\()"
)
_ASSIGNMENT = re.compile(r"\w++\+?=([^\s;&|()<>]*+)")
_DECLARATION = re.compile(
    rf"(?:{_COMMAND_START}|\)[ \t]*+\{{[ \t]++)"
    r"(?P<command>(?:export|local|declare|typeset|readonly)"
    rf"(?:[ \t]++(?:{_ASSIGNMENT.pattern}|-?\w++))++)(?=[ \t]*+(?:(?P<and>&&)|[;\n]|\Z))"
)
_INNERMOST_SUBSTITUTION = re.compile(r"\$\([^()]*+\)")
_RUNS_A_COMMAND = re.compile(r"\$\((?!\()|`")
_STATEMENT = re.compile(r"(?:(?:&&|\|)\s*+|[^;\n])++")
# Before `&&`, these ask a question, and "no" is not a failure.
_QUESTION = re.compile(
    r"(?:^|[|;(){])\s*+(?:(?:then|do|else)\s++)?(?:[\[!?]|(?:test|false|[ef]?grep|rg|pgrep|cmp"
    r"|diff|ls|command|which|type|hash|kill|read|mountpoint|if|elif|while|until)(?!\S))"
)
# After `&&`, these show that the script has a plan for failure, as in a loop that tries again.
_BRANCH = re.compile(
    r"(?:^|[;{\n])\s*+(?:break|continue|return|exit)(?![^\s;])|^\s*+\w++=\S*+\s*+$"
)


def strict(script: str, prelude: Path, failure_file: Path) -> str:
    """Return a script with the same line numbers, which writes a failed one to `failure_file`."""
    if script.startswith(f"{PLAIN_SHELL}\n"):
        return script
    script = _with_declarations_split(script)
    masked = _masked(script)
    # A script that sets its own module path must not lose burstlane's library by that.
    additions = [(found.end(), f':"${TOOLKIT}/python"') for found in _MODULE_PATH.finditer(masked)]
    if not re.search(r"[;|\n(]|(?<!&)&(?!&)", masked.strip()):
        # Its status is already that of what failed, and the shell can `exec` it.
        return _with(script, additions)
    if "PIPESTATUS" not in script and "lastpipe" not in script:
        additions += _checks_of_pipes(script)
    additions += [*_checks_of_lists(masked), *_checks_of_waits(masked)]
    start = (
        f"burstlane_failure={shlex.quote(str(failure_file))} "
        f"burstlane_manages_pipefail={'' if 'pipefail' in script else 'yes'}; "
        f". {shlex.quote(str(prelude))}; "
    )
    # An unended here-document would take in whatever came after it.
    is_open = any(found["unended"] for found in _INERT.finditer(script))
    return start + _with(script, additions) + ("" if is_open else "\n\nburstlane_end")


def failed_line(script: str, failure_file: Path) -> str | None:
    """Return words like `line 2: python train.py`, if the script stopped at a line that failed."""
    try:
        with failure_file.open() as file:
            number = int(file.read(20))
        text = script.split("\n")[number - 1].strip()
    except (OSError, ValueError, IndexError):
        return None
    return f"line {number}: {text[:200]}"


def _masked(script: str) -> str:
    """Return text of the same length, in which each `|`, `&`, `;` and bracket is an operator."""
    return _CASE_PATTERN.sub(
        lambda found: found[1] + " " * len(found[2]), _INERT.sub(_mask, script)
    )


def _mask(found: re.Match[str]) -> str:
    """Return a stand-in of the same length, in which `?` marks a test in double brackets."""
    text = found[0]
    if found["comment"] or text == "\\\n":
        return " " * len(text)
    return ("?" if text.startswith(("[[", "((")) else "<" if text[0] == "<" else "x") * len(text)


def _with(script: str, additions: list[_Addition]) -> str:
    """Return the script with the additions. Those at one position keep their order."""
    parts, done = [], 0
    for position, text in sorted(additions, key=lambda addition: addition[0]):
        parts += [script[done:position], text]
        done = position
    return "".join([*parts, script[done:]])


def _with_declarations_split(script: str) -> str:
    """Return the script with each declaration's commands run first, in plain assignments."""
    flat, count = _masked(script), 1
    while count:
        flat, count = _INNERMOST_SUBSTITUTION.subn(lambda found: "x" * len(found[0]), flat)
    for found in reversed(list(_DECLARATION.finditer(flat))):
        start, end = found.span("command")
        spans = [word.span(1) for word in _ASSIGNMENT.finditer(flat, start, end)]
        values = [script[first:last] for first, last in spans]
        # Brackets that do not pair up show that quotes nest too deeply to tell where a value ends.
        is_understood = all(value.count("(") == value.count(")") for value in values)
        if not (is_understood and any(map(_RUNS_A_COMMAND.search, values))):
            continue
        # Before `&&`, `set -e` is not in force.
        joint = " || burstlane_if_strict && " if found["and"] else "; "
        assignments, declaration, done = "", "", start
        for number, (first, last) in enumerate(spans):
            assignments += f"burstlane_value_{number}={script[first:last]}{joint}"
            declaration += f'{script[done:first]}"$burstlane_value_{number}"'
            done = last
        script = (
            f"{script[:start]}{{ {assignments}{declaration}{script[done:end]}; }}{script[end:]}"
        )
    return script


def _checks_of_pipes(script: str, offset: int = 0) -> Iterator[_Addition]:
    """Yield the additions that keep a reader that leaves early from failing its pipeline."""
    masked = _masked(script)
    for found in _EARLY_READER.finditer(masked):
        yield offset + found.end(), "burstlane_reader "
    for found in _PIPE_IN_A_CONDITION.finditer(masked):
        earliest = max(found.start() - _LONGEST_NEGATED, 0)
        if negation := _NEGATION.search(masked, earliest, found.end()):
            yield offset + negation.end(), "{ "
        yield offset + found.end(), f" || burstlane_unless_sigpipe{'; }' if negation else ''} "
    for quoted in _INERT.finditer(script):
        for inner in _SUBSTITUTION.finditer(quoted[0]) if quoted[0].startswith('"') else ():
            yield from _checks_of_pipes(inner[0], offset + quoted.start() + inner.start())


def _checks_of_waits(masked: str) -> Iterator[_Addition]:
    """Yield the additions that make a bare `wait` fail if a background job has failed.

    There are none for a script that looks after its jobs itself, by ending or awaiting them.
    """
    waits = [found.end() for found in _BARE_WAIT.finditer(masked)]
    if waits and len(waits) == len(re.findall(r"\b(?:wait|p?kill|killall|disown)\b", masked)):
        yield from ((found.end(), " burstlane_started; ") for found in _BACKGROUND.finditer(masked))
        yield from ((position, "burstlane_") for position in waits)
        # Of a pipeline that has ended, bash remembers only the last command. A list is one job.
        for statement in _STATEMENT.finditer(masked):
            for found in _BACKGROUND_PIPELINE.finditer(statement[0]):
                yield statement.start() + found.end(), " : && "


def _checks_of_lists(masked: str) -> Iterator[_Addition]:
    """Check the lists in each group, innermost first, and then take the group for one word."""
    flat = masked = _SUBSTITUTION.sub(lambda found: "x" * len(found[0]), masked)
    while groups := list(_INNERMOST_GROUP.finditer(flat)):
        for group in groups:
            yield from _checks_between(flat, masked, group.start() + 1, group.end() - 1)
        flat = _INNERMOST_GROUP.sub(lambda found: "x" * len(found[0]), flat)
    yield from _checks_between(flat, masked, 0, len(flat))


def _checks_between(flat: str, masked: str, start: int, end: int) -> Iterator[_Addition]:
    """Yield a check for each list like `a && b` in a span of the script.

    `flat` is `masked` with its groups masked too.
    """
    for statement in _STATEMENT.finditer(flat, start, end):
        text = statement[0].rstrip()
        earlier, is_a_list, last = text.rpartition("&&")
        is_plain = not re.search(r"\|\||[(){}]|<<", text)
        opens_a_block = re.search(r"(?:^|\s)(?:if|while|until|for|case|select)\s", last)
        if not (is_a_list and is_plain and last.strip()) or opens_a_block or "&" in last:
            continue
        with_groups = masked[statement.start() : statement.start() + len(text)]
        asks = any(map(_QUESTION.search, with_groups[: len(earlier)].split("&&")))
        if not (asks or _BRANCH.search(with_groups[-len(last) :])):
            yield statement.start() + len(text), "; burstlane_checked"
