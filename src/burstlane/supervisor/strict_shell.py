"""Makes a script stop at its first failure. for_jobs/strict.sh does the part that a shell can.

Two cases run no trap, so a call is added to the script for each, on the same line: a pipeline
that is a condition, and a list like `a && b`.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from burstlane.model.shell import PLAIN_SHELL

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
    | <<-?[ \t]*+['"\\]?(?P<word>[\w.-]++).*?\n\t*+(?P=word)(?=\n|\Z)
    | (?P<unended><<.*)
    """,
    re.VERBOSE | re.DOTALL,
)
_SUBSTITUTION = re.compile(r"\$\([^()]*+\)")
_PIPE_IN_A_CONDITION = re.compile(
    r"(?<!\|)\|(?!\|)&?(?!\s*+(?:for|select|case)\b)\s*+[^|&;()\n]++"
    r"(?=&&|\|\||[;\n]\s*+(?:then|do)\b)"
)
_STATEMENT = re.compile(r"(?:(?:&&|\|)\s*+|[^;\n])++")
# Before `&&`, these ask a question, and "no" is not a failure.
_QUESTION = re.compile(
    r"(?:^|\|)\s*+(?:(?:then|do|else)\s++)?(?:[\[!?]|(?:test|false|[ef]?grep|rg|pgrep|cmp|diff|ls"
    r"|command|which|type|hash|kill|read|mountpoint|if|elif|while|until)(?!\S))"
)
# After `&&`, these show that the script has a plan for failure, as in a loop that tries again.
_BRANCH = re.compile(r"\s*+(?:(?:break|continue|return|exit)(?!\S)|\w++=\S*+\s*+$)")


def strict(script: str, prelude: Path, failure_file: Path) -> str:
    """Return a script with the same line numbers, which writes a failed one to `failure_file`."""
    if script.startswith(f"{PLAIN_SHELL}\n"):
        return script
    masked = _INERT.sub(_mask, script)
    if not re.search(r"[;|\n(]|(?<!&)&(?!&)", masked.strip()):
        return script  # Its status is already that of what failed, and the shell can `exec` it.
    additions = list(_checks_of_lists(masked))
    if "PIPESTATUS" not in script:
        conditions = _PIPE_IN_A_CONDITION.finditer(masked)
        additions += [(found.end(), " || burstlane_unless_sigpipe ") for found in conditions]
    parts, done = [], 0
    for position, text in sorted(additions):
        parts += [script[done:position], text]
        done = position
    start = (
        f"burstlane_failure={shlex.quote(str(failure_file))} "
        f"burstlane_manages_pipefail={'' if 'pipefail' in script else 'yes'}; "
        f". {shlex.quote(str(prelude))}; "
    )
    # An unended here-document would take in whatever came after it.
    is_open = any(found["unended"] for found in _INERT.finditer(script))
    return "".join([start, *parts, script[done:], "" if is_open else "\n\nburstlane_end"])


def failed_line(script: str, failure_file: Path) -> str | None:
    """Return words like `line 2: python train.py`, if the script stopped at a line that failed."""
    try:
        with failure_file.open() as file:
            number = int(file.read(20))
        text = script.split("\n")[number - 1].strip()
    except (OSError, ValueError, IndexError):
        return None
    return f"line {number}: {text[:200]}"


def _mask(found: re.Match[str]) -> str:
    """Return a stand-in of the same length, in which `?` marks a test in double brackets."""
    text = found[0]
    if found["comment"] or text == "\\\n":
        return " " * len(text)
    return ("?" if text.startswith(("[[", "((")) else "<" if text[0] == "<" else "x") * len(text)


def _checks_of_lists(masked: str) -> Iterator[tuple[int, str]]:
    flat = _SUBSTITUTION.sub(lambda found: "x" * len(found[0]), masked)
    for statement in _STATEMENT.finditer(flat):
        text = statement[0].rstrip()
        *earlier, last = text.split("&&")
        is_plain = not re.search(r"\|\||[(){}]|<<", text)
        opens_a_block = re.search(r"(?:^|\s)(?:if|while|until|for|case|select)\s", last)
        if not earlier or not is_plain or opens_a_block or "&" in last or not last.strip():
            continue
        if not _BRANCH.match(last) and not any(map(_QUESTION.search, earlier)):
            yield statement.start() + len(text), "; burstlane_checked"
