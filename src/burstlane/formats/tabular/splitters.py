"""Finds the ways in which a line of text may split into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

USUAL_DELIMITERS = (",", "\t", ";", "|")
RULER = re.compile(r"[-=+|: ]*[-=]{2}[-=+|: ]*")
SPACES = " "  # As a delimiter, this means any run of spaces.
_WIDE_SPACES = "  "  # This means any run of two or more, so that a cell may hold single spaces.
_VALUES_WITH_MARKS = re.compile(r"(?<=\w)[-/=:](?=\w)|(?<=\d) ?%")
_MAX_QUOTED_LINES = 200
_MAX_ALIGNED_WIDTH = 5000


@dataclass(frozen=True)
class Splitter:
    """Cuts at a delimiter, or at the fixed places where columns start."""

    delimiter: str = ""
    starts: tuple[int, ...] = ()

    def split(self, line: str) -> list[str]:
        """Return the line's cells, honouring quotes."""
        if '"' in line and (cells := self._unquoted(line)):
            return cells
        return self.split_plainly(line)

    def split_plainly(self, line: str) -> list[str]:
        """Return the line's cells, treating quotes as ordinary characters."""
        if self.starts:
            return self._cut(line)
        if self.delimiter == SPACES:
            return line.split()
        if self.delimiter == _WIDE_SPACES:
            return re.split(r"\s{2,}", line.strip())
        return list(map(str.strip, line.split(self.delimiter)))

    def records(
        self, lines: Sequence[str], first: int, width: int
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield each record from `lines[first]` on, with the number of its first line."""
        position = first
        while position < len(lines):
            line = lines[position]
            position += 1
            if '"' not in line:
                yield position, self.split_plainly(line)
                continue
            cells, extra_lines = self._quoted_record(lines, position - 1, width)
            yield position, cells
            position += extra_lines

    def _cut(self, line: str) -> list[str]:
        cuts = list(zip(self.starts, (*self.starts[1:], None), strict=True))
        if not line.isascii():
            # Programs written in C pad to a number of bytes, not of letters.
            raw = line.encode(errors="replace")
            if not any(raw[start - 1 : start].strip() for start in self.starts[1:]):
                return [raw[start:end].decode(errors="replace").strip() for start, end in cuts]
        return [line[start:end].strip() for start, end in cuts]

    def _quoted_record(self, lines: Sequence[str], at: int, width: int) -> tuple[list[str], int]:
        """Return the cells of a record with quotes in it, and how many more lines it took up."""
        # Tools such as sacct quote nothing, so quotes count only where they give a row that fits.
        text = lines[at]
        if text.count('"') % 2:
            for extra, line in enumerate(lines[at + 1 : at + _MAX_QUOTED_LINES], 1):
                text += "\n" + line
                if line.count('"') % 2:
                    cells = self._unquoted(text, strict=True)
                    if len(cells) == width:
                        return cells, extra
                    break
        cells, plain = self.split(lines[at]), self.split_plainly(lines[at])
        return (plain if len(cells) != width == len(plain) else cells), 0

    def _unquoted(self, text: str, *, strict: bool = False) -> list[str]:
        if len(self.delimiter) != 1 or self.delimiter in '"\n':
            return []
        try:
            rows = csv.reader(
                [text], delimiter=self.delimiter, skipinitialspace=True, strict=strict
            )
            return list(map(str.strip, next(rows)))
        except (csv.Error, ValueError):
            return []


def splitters_for(line: str, next_line: str) -> list[Splitter]:
    """Return every likely way to split `line`, the likeliest first."""
    found = []
    if re.fullmatch(r" *-+(?: +-+)+ *", next_line):
        starts = [run.start() for run in re.finditer(r"-+", next_line)]
        found.append(Splitter(starts=(0, *starts[1:])))
    line = _VALUES_WITH_MARKS.sub("0", line)
    runs = Counter(re.findall(r"""[^\w "'.()\[\]]+""", line))
    found += [Splitter(run) for run, _ in runs.most_common(2) if 1 < len(run) <= 4]
    marks = Counter("".join(runs.elements()))
    for mark in dict.fromkeys([*USUAL_DELIMITERS, *(mark for mark, _ in marks.most_common(4))]):
        if marks[mark]:
            found += [Splitter(_whole(mark, line)), Splitter(mark)]
    return [*found, Splitter(SPACES), Splitter(_WIDE_SPACES)]


def aligned_splitter(lines: Sequence[str]) -> Splitter:
    """Return a splitter for columns that are lined up with spaces and have no ruler.

    It cuts wherever every line has a space.
    """
    longest = max(lines, key=len)[:_MAX_ALIGNED_WIDTH]
    gaps = {
        at
        for at, character in enumerate(longest)
        if character == " " and all(line[at : at + 1] in ("", " ") for line in lines)
    }
    starts = [at for at in range(len(longest)) if at not in gaps and (at - 1 in gaps or not at)]
    return Splitter(starts=(0, *starts[1:]))


def _whole(mark: str, line: str) -> str:
    """Return the longer delimiter, such as `|#` or `<SEP>`, that `mark` always begins, if any."""
    rests = {
        line[found.start() : found.start() + 8] for found in re.finditer(re.escape(mark), line)
    }
    if line.count(mark) < 2:
        return mark
    low, high = min(rests), max(rests)
    shared = next((low[:n] for n in range(len(low), 0, -1) if high.startswith(low[:n])), mark)
    ending_in_a_mark = re.match(r'[^ "]*[^\w "]', shared)
    return ending_in_a_mark[0] if ending_in_a_mark else mark
