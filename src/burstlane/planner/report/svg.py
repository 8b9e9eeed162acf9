"""A small plotting surface that writes SVG. Colours and type come from the page's style sheet."""

from collections.abc import Callable, Iterable, Sequence
from html import escape

from burstlane.planner.report.ticks import round_ticks

Point = tuple[float, float]
Tick = tuple[float, str]

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 18, 44
_NEAR = (-10, 20, -25, 35, -40, 50)
_FAR = (*_NEAR, -55, 65, -70, 80)
ABOVE, BELOW = (-28, -42, -10), (20, 35, -10)
_CHARACTER_WIDTH, _LINE_HEIGHT = 7.6, 14  # These keep bold 12px labels apart, in a wide font.


def labelled_ticks(
    top: float, label: Callable[[float], str], *, least_step: float = 0
) -> list[Tick]:
    """Return round ticks from zero to `top` or just past it, each with its label."""
    return [(value, label(value)) for value in round_ticks(top, least_step=least_step)]


class Plot:
    """One chart, drawn in the data's own units. The y axis runs from zero to its last tick."""

    def __init__(
        self,
        size: tuple[int, int],
        x_range: Point,
        x_ticks: Sequence[Tick],
        y_ticks: Sequence[Tick],
        right: int = _RIGHT,
    ) -> None:
        self._right = right
        self._width, self._height = size
        self._x_range = x_range
        self.top = y_ticks[-1][0]
        self._marks: list[str] = []
        self._labels: list[str] = []
        # Each is a label's left edge, right edge and baseline.
        self._taken: list[tuple[float, float, float]] = []
        for value, text in y_ticks:
            self.line([(x_range[0], value), (x_range[1], value)], "grid" if value else "axis")
            self._text(_LEFT - 8, self._y(value) + 4, text, "tick", "end")
        for value, text in self._spaced(x_ticks):
            x, y = self._x(value), self._y(0)
            self._marks.append(f'<path class="axis" d="M{x:.1f},{y:.1f}v5"/>')
            self._text(x, y + 18, text, "tick", "middle")

    def line(self, points: Iterable[Point], style: str) -> None:
        self._marks.append(f'<path class="{style}" d="{self._path(points)}"/>')

    def area(self, points: Sequence[Point], style: str) -> None:
        """Fill between the points and zero."""
        self.line([(points[0][0], 0), *points, (points[-1][0], 0)], style)

    def level(self, value: float, text: str, style: str) -> None:
        """Draw a line across the plot, and label it in the right margin."""
        self.line([(self._x_range[0], value), (self._x_range[1], value)], style)
        left, width = self._x(self._x_range[1]) + 6, len(text) * _CHARACTER_WIDTH
        y = self._y(value) + 4
        if not self._is_free(left, width, y):
            y = self._taken[-1][2] + (_LINE_HEIGHT + 1) * (1 if y > self._taken[-1][2] else -1)
        self._taken.append((left, left + width, y))
        self._text(left, y, text, f"label {style}", "start")

    def flag(self, point: Point, height: float, text: str) -> None:
        """Put a label on a pole that rises from the point by a share of the plot's height."""
        top = (point[0], min(point[1] + height * self.top, self.top))
        self.line([point, top], "axis")
        self._text(self._x(top[0]), self._y(top[1]) - 5, text, "label plain", "middle")

    def dot(self, point: Point, style: str, tooltip: str) -> None:
        x, y = self._x(point[0]), self._y(point[1])
        self._taken.append((x - 5, x + 5, y + 4))
        self._marks.append(
            f'<circle class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="5">'
            f"<title>{escape(tooltip)}</title></circle>"
        )

    def label(self, point: Point, text: str, style: str = "", rises: Sequence[int] = _NEAR) -> None:
        """Put text beside a point, at the first of `rises` that is inside the plot and free."""
        x, y = self._x(point[0]), self._y(point[1])
        width = len(text) * _CHARACTER_WIDTH
        places = [
            (left, y + rise)
            for rise in (*rises, *_FAR)
            for left in (x - width / 2, x + 4, x - 4 - width)
            if left >= _LEFT and left + width <= self._width - 2 and 12 <= y + rise < self._y(0)
        ]
        free = (place for place in places if self._is_free(place[0], width, place[1]))
        left, baseline = next(free, (min(x - width / 2, self._width - 2 - width), y - 10))
        self._taken.append((left, left + width, baseline))
        self._text(left + width / 2, baseline, text, f"label {style}".strip(), "middle")

    def render(self, description: str, x_title: str = "") -> str:
        middle = (_LEFT + self._width - self._right) / 2
        self._text(middle, self._height - 6, x_title, "tick", "middle")
        return (
            f'<svg viewBox="0 0 {self._width} {self._height}" role="img" '
            f'aria-label="{escape(description)}">{"".join(self._marks + self._labels)}</svg>'
        )

    def _spaced(self, ticks: Sequence[Tick]) -> list[Tick]:
        """Return the ticks of the x axis whose labels fit beside each other and inside the plot."""
        kept, free_from = [], 0.0
        for value, text in ticks:
            x, half = self._x(value), len(text) * _CHARACTER_WIDTH / 2
            if free_from <= x - half and x + half <= self._width:
                kept.append((value, text))
                free_from = x + half
        return kept

    def _is_free(self, left: float, width: float, baseline: float) -> bool:
        return all(
            left > right or left + width < start or abs(baseline - other) >= _LINE_HEIGHT
            for start, right, other in self._taken
        )

    def _text(self, x: float, y: float, text: str, style: str, anchor: str) -> None:
        if text:
            self._labels.append(
                f'<text class="{style}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">'
                f"{escape(text)}</text>"
            )

    def _path(self, points: Iterable[Point]) -> str:
        return "M" + "L".join(f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points)

    def _x(self, value: float) -> float:
        low, high = self._x_range
        return _LEFT + (value - low) / (high - low) * (self._width - _LEFT - self._right)

    def _y(self, value: float) -> float:
        return self._height - _BOTTOM - value / self.top * (self._height - _TOP - _BOTTOM)
