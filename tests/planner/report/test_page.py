"""The plan's web page is complete, safe and readable."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from burstlane.planner.history import History, Source, Traffic
from burstlane.planner.report.page import as_page
from tests.support.browser import evaluate
from tests.support.plans import HOUR, hourly, jobs, peaky, planned, random_rows, series

HOSTILE = '<script>alert("x")</script>'


@pytest.fixture(scope="module")
def page():
    history = jobs(peaky(HOSTILE) + peaky("vision", base=0))
    history = replace(history, sources=(Source(HOSTILE, "CSV", 1, {}),), notes=(HOSTILE,))
    return as_page(planned(history, fleet=40))


def test_the_answer_comes_first_and_then_the_four_charts(page):
    assert re.search(r"<h1>Burst. Own or reserve 8 GPUs", page)
    assert page.index("<h1>") < page.index("<table") < page.index("<svg")
    assert re.findall(r'aria-label="([^"]+)"', page) == [
        "GPUs needed over time, with the number to own",
        "GPUs needed against the share of time",
        "Monthly cost against the number of GPUs owned",
        "Monthly cost against waiting time",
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
    assert len(charts) == 4
    for chart in map(ElementTree.fromstring, charts):
        width, height = map(float, chart.get("viewBox").split()[2:])
        for path in chart.iter("path"):
            for x, y in re.findall(r"[ML]([^,]+),([^Lv]+)", path.get("d")):
                assert 0 <= float(x) <= width and 0 <= float(y) <= height


_LAYOUT = """
const box = it => it.getBoundingClientRect();
const meet = (a, b) =>
  a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
const clashes = [];
for (const svg of document.querySelectorAll("svg")) {
  const texts = [...svg.querySelectorAll("text")];
  texts.forEach((text, index) => {
    const outside = box(text).left < box(svg).left || box(text).right > box(svg).right;
    if (outside || texts.slice(index + 1).some(other => meet(box(text), box(other))))
      clashes.push(text.textContent);
  });
}
const root = document.documentElement;
return {
  clashes,
  sideways: root.scrollWidth > root.clientWidth,
  answerInView: box(document.querySelector("h1")).bottom < 300,
  styled: document.defaultView.getComputedStyle(document.querySelector("path.owned")).fill,
};
"""


@pytest.mark.browser
@pytest.mark.parametrize("width", [390, 1100])
def test_in_a_browser_no_label_is_cut_or_covered(width, tmp_path):
    page = as_page(planned(jobs(random_rows(0, 400)), fleet=24))
    assert evaluate(page, _LAYOUT, tmp_path, width) == {
        "clashes": [],
        "sideways": False,
        "answerInView": True,
        "styled": "rgb(44, 90, 140)",
    }
