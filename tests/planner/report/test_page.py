"""The plan's web page is complete, safe and readable."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from burstlane.planner.history import History, Source, Traffic
from burstlane.planner.report.page import as_page
from tests.support.browser import chromium
from tests.support.plans import HOUR, hourly, jobs, peaky, planned, random_rows, series

HOSTILE = '<script>alert("x")</script>'


@pytest.fixture(scope="module")
def page():
    history = jobs(peaky(HOSTILE) + peaky("vision", base=0))
    history = replace(history, sources=(Source(HOSTILE, "CSV", 1, {}),), notes=(HOSTILE,))
    return as_page(planned(history, fleet=40))


def test_the_answer_comes_first_and_then_the_charts(page):
    assert re.search(r"<h1>Burst. Own or reserve 8 GPUs", page)
    assert page.index("<h1>") < page.index("<table") < page.index("<svg")
    assert re.findall(r'aria-label="([^"]+)"', page)[::2] == [
        "GPUs needed over time, with the number to own",
        "GPUs needed against the share of time",
        "Monthly cost against the number of GPUs owned",
        "Monthly cost against waiting time",
        "Monthly rent against delay",
    ]


def test_it_fetches_nothing_and_users_text_stays_text(page):
    assert not re.search(r"<script|<link|<img|url\(|@import|https?:", page)
    assert page.count("&lt;script&gt;") >= 3


@pytest.mark.parametrize(
    ("history", "flags"),
    [
        (jobs([(0, 1 / HOUR, 1)]), {}),
        (series([4] * 3), {"fleet": 1}),
        (series([9] + [0] * 99), {"max_gpus": 0}),
        (replace(jobs([(0, 1, 1), (40_000, 1, 64)]), dated=False), {"fleet": 5000}),
        (jobs(peaky()), {"tier": "on-prem", "currency": "JPY", "usd_rate": 150}),
        (History(traffic=Traffic(hourly([5, 45, 0]), 9e4, 3 * HOUR), requests_per_gpu=10), {}),
    ],
)
def test_odd_histories_draw_inside_their_charts(history, flags):
    charts = re.findall(r"<svg.*?</svg>", as_page(planned(history, **flags)))
    assert len(charts) >= 8
    for chart in map(ElementTree.fromstring, charts):
        width, height = map(float, chart.get("viewBox").split()[2:])
        for path in chart.iter("path"):
            for x, y in re.findall(r"[ML]([^,]+),([^Lv]+)", path.get("d")):
                assert 0 <= float(x) <= width and 0 <= float(y) <= height


_LAYOUT = """() => {
  const box = element => element.getBoundingClientRect();
  const shown = query =>
    [...document.querySelectorAll(query)].filter(element => element.checkVisibility());
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  const clashes = [];
  for (const svg of shown("svg")) {
    const texts = [...svg.querySelectorAll("text")];
    texts.forEach((text, index) => {
      const outside = box(text).left < box(svg).left || box(text).right > box(svg).right;
      if (outside || texts.slice(index + 1).some(other => meet(box(text), box(other))))
        clashes.push(text.textContent);
    });
  }
  const root = document.documentElement;
  const isCut = element =>
    box(element).right > root.clientWidth + 1 || element.scrollWidth > element.clientWidth + 1;
  return {
    clashes,
    cutOff: shown("table, td, tbody th, svg, dd").filter(isCut).map(cut => cut.textContent),
    sideways: root.scrollWidth > root.clientWidth,
    charts: shown("svg").length,
    legible: shown("svg").every(svg => box(svg).width >= 0.7 * svg.viewBox.baseVal.width),
    teams: shown(".checks tbody tr").length,
    hiddenCells: document.querySelectorAll("td").length - shown("td").length,
    answerInView: box(document.querySelector("h1")).bottom < 300,
    styled: getComputedStyle(document.querySelector("path.owned")).fill,
  };
}"""


@pytest.mark.browser
def test_on_a_phone_a_desk_and_paper_nothing_is_cut_off_or_covered():
    teams = [f"team-{number}" for number in range(11)] + ["a_long_name_without_a_break" * 3]
    rows = [(*row, teams[at % len(teams)]) for at, row in enumerate(random_rows(0, 120))]
    text = as_page(planned(jobs(rows), f"teams: {{{teams[-1]}: {{tier: open}}}}", fleet=24))
    with chromium() as browser:
        page = browser.new_page()
        page.set_content(text)
        # A4 paper leaves about 718 px between its margins.
        for media, width in [*(("screen", px) for px in (390, 800, 970, 1100)), ("print", 718)]:
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            assert page.evaluate(_LAYOUT) == {
                "clashes": [],
                "cutOff": [],
                "sideways": False,
                "charts": 5,
                "legible": True,
                "teams": 12,
                "hiddenCells": 0,
                "answerInView": True,
                "styled": "rgb(44, 90, 140)",
            }, (media, width)
