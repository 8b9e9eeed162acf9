"""What `connect` and `disconnect` do to a config's text."""

import json

import pytest

from burstlane.cli.commands.admin.connect.config_text import ConfigText
from burstlane.cli.commands.admin.init import local_config

KEYS = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 4, "aws": {"security_groups": ["sg-1"]}}
SANDBOX = "{cloud: sandbox, max_gpus: 1, offers: [{type: a, cpus: 1, spot: 1}]}"
WIDE = f"""\
# Ours.
pools:
    home:
        engine: local   # the workstation
        country: NO
    # Costs nothing.
    rehearsal: {SANDBOX}

# Who may go where.
lanes:
- name: private
  match: {{tier: on-prem}}
  pools: home
- name: all   # the rest
  pools:
  - home   # first
  - rehearsal
"""


def connected(text):
    config = ConfigText(text, "burstlane.yaml")
    config.set_pool("london", KEYS)
    config.put_in_default_lane("london", delay_cost=3)
    return config


@pytest.mark.parametrize("text", [local_config(), WIDE])
def test_disconnecting_gives_back_the_very_same_text(text):
    after = connected(text)
    assert after.parse().lanes[-1].pools == ("home", "london")
    changed = [line for line in text.splitlines() if line not in after.text.splitlines()]
    assert "rehearsal" in changed[0]
    assert all("max_wait" in line for line in changed[1:])
    undone = ConfigText(after.text, "burstlane.yaml")
    undone.remove_pool("london")
    assert undone.text == text


@pytest.mark.parametrize("text", [local_config(), "currency: USD"])
def test_the_lane_for_a_first_cloud_puts_a_price_on_waiting(text):
    [lane] = connected(text).parse().lanes
    assert (lane.delay_cost, lane.max_wait) == (3, 24 * 3600)


def test_a_comment_stays_with_the_section_that_it_leads_into():
    assert "[sg-1]\n\n# Who may go where.\nlanes:" in connected(WIDE).text


@pytest.mark.parametrize(
    ("text", "lanes"),
    [
        ("currency: USD", [("home", "london")]),
        (json.dumps({"pools": {"home": {"engine": "local"}}}), [("home", "london")]),
        (f"pools:\n  home: {{engine: local}}\n  rehearsal: {SANDBOX}", [("home", "london")]),
        (
            "lanes:\n  - {name: default, match: {kind: service}, pools: home}\n",
            [("home",), ("home", "london")],
        ),
        ("lanes:\n  - name: default\n    pools: home\n", [("home", "london")]),
    ],
)
def test_any_config_lets_work_reach_the_pool(text, lanes):
    after = connected(text)
    after.set_budget(50)
    config = after.parse()
    assert [lane.pools for lane in config.lanes] == lanes
    assert (config.pools["london"].aws.security_groups, config.budget) == (("sg-1",), 50)
    assert config.pools["home"].engine == "local"
    assert all(line in after.text for line in text.splitlines() if line.startswith("#"))
    undone = ConfigText(after.text, "burstlane.yaml")
    undone.remove_pool("london")
    assert "london" not in undone.text and undone.parse().budget == 50


def test_the_first_configs_team_does_not_undercut_a_larger_budget():
    config = connected(local_config())
    config.set_budget(500)
    assert config.parse().budget == config.parse().teams["default"].budget == 500


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--region eu-west-2", "--budget"),
        ("--region london --budget 1", "london"),
        ("--region eu-west-2 --budget lots", "lots"),
        ("--region eu-west-2 --budget 1 --pool home", "Name another with --pool"),
        ("--region eu-west-2 --budget 1 --pool ../x", "../x"),
        ("--region eu-west-2 --budget 1 --max-gpus -1", "max_gpus"),
        ("--region eu-west-2 --budget 1 --set types", "KEY=VALUE"),
        ("--region eu-west-2 --budget 1 --set disk_sise=1TB", "disk_size"),
        ("--region eu-west-2 --budget 1 --set joins=home", "joins"),
    ],
)
def test_bad_flags_are_refused_before_any_cloud_is_called(laptop, monkeypatch, flags, words):
    monkeypatch.setattr("socket.socket.connect", lambda *arguments: pytest.fail("It called."))
    assert words in laptop.run(f"connect aws {flags} --yes", expect=2)
    assert not laptop.file.exists()


def test_disconnect_leaves_alone_what_connect_did_not_make(laptop):
    laptop.run("init")
    assert "did not make" in laptop.run("disconnect rehearsal --yes", expect=2)
    assert "No pool 'paris'" in laptop.run("disconnect paris --yes", expect=2)
