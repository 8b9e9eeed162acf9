"""This test runs the dashboard's queries on PostgreSQL, which the browser's tests do not use."""

import re
from urllib.request import Request, urlopen

import pytest

from benchmarks import books
from benchmarks.dashboard import PAGES, fill


@pytest.mark.postgres
def test_every_page_answers(postgres_url, live):
    fill(postgres_url, jobs=60, span_s=600)
    live.env["BURSTLANE_DATABASE_URL"] = postgres_url
    live.up(**books.CONFIG, datasets={"corpus": {"tier": "open"}})
    url, token = live.client.server()["url"], (live.home / "token").read_text()

    def read(page):
        with urlopen(Request(url + page, headers={"Authorization": f"Bearer {token}"})) as reply:
            return reply.read().decode()

    def found(search):
        return set(re.findall(r'href="/workloads/job-(\d+)', read(f"/workloads?search={search}")))

    for page in PAGES:
        assert "<h1" in read(page), page
    assert found("JOB-5") == {"5", *(f"5{number}" for number in range(10))}
    assert found("job_5") == found("%25") == found("%00") == set()
