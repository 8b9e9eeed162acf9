"""This module looks at a workload's inputs and at its outputs' bucket before it is accepted.

So a misspelt URL or a missing key is refused before anything is rented, and the scheduler knows
each input's size. Only the team's own secrets open a bucket or a hub, and only the config says at
which address.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from burstlane.clouds.buckets import locate
from burstlane.model.config.config import Config
from burstlane.model.config.stores import PoolStore
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.tiers import OPEN
from burstlane.model.workload.remote import (
    KEY_NAMES,
    RemotePlace,
    RemoteUrl,
    ResolvedInput,
    parse_remote_url,
    remote_url_or_none,
)
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.documents import KeyProblem
from burstlane.model.yaml.tree import KeyPath
from burstlane.policy.eligibility.permissions import may_read
from burstlane.storage.remote.downloading import open_source

_AT_ONCE = 8

# By URL, the tiers and the datasets that bind the outputs that were sent there.
SentOutputs = Mapping[str, tuple[list[str], list[str]]]


@dataclass(frozen=True)
class RemoteData:
    """This is what was found for one workload, with the tiers and datasets that come with it."""

    inputs: tuple[ResolvedInput, ...] = ()
    destination: RemotePlace | None = None
    tiers: frozenset[str] = frozenset()
    datasets: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()


class _Wanted(NamedTuple):
    """An input or a dataset that has to be looked up, with the key that names it."""

    key: KeyPath
    name: str
    url: str
    is_dataset: bool


@dataclass
class RemoteResolver:
    """This looks up the URLs of one file's workloads, each of them once."""

    config: Config
    # This returns those of the named secrets that a team has.
    team_secrets: Callable[[str, tuple[str, ...]], dict[str, str]]
    sent_outputs: Callable[[], SentOutputs]
    # A job that goes on from another's work keeps the commits that these hubs' URLs were at.
    pinned: Mapping[str, str] = field(default_factory=dict)
    _found: dict[tuple[str, str], tuple[ResolvedInput, RemoteUrl]] = field(default_factory=dict)

    def resolve(self, spec: WorkloadSpec, team: str, folder: str) -> RemoteData:
        """Look up a workload's URLs, or raise KeyProblem. Its outputs go below `folder`."""
        wanted = list(self._wanted(spec, team))
        destination = self._destination(spec, team, folder) if spec.outputs_url else None
        if not wanted:
            return RemoteData(destination=destination)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            found = list(threads.map(lambda one: self._look_up(one, team), wanted))
        tiers, datasets, warnings = set[str](), set[str](), list[str]()
        sent = self.sent_outputs()
        for one, (_, present_url) in zip(wanted, found, strict=True):
            if one.is_dataset:
                continue
            urls = {parse_remote_url(one.url), present_url}
            named = {name for url in urls for name in self._datasets_at(url)}
            bound = {self.config.datasets[name].tier for name in named}
            for url, (their_tiers, their_datasets) in sent.items():
                if present_url.overlaps(parse_remote_url(url)):
                    bound.update(their_tiers)
                    named.update(set(their_datasets) & self.config.datasets.keys())
            if bound := bound - {OPEN}:
                what = f"data of {', '.join(sorted(named))}" if named else "restricted outputs"
                warnings.append(
                    f"The input {one.name} holds {what}, so tier {', '.join(sorted(bound))} binds "
                    "this workload too."
                )
            tiers |= bound
            datasets |= named
        inputs = tuple(resolved for resolved, _ in found)
        return RemoteData(inputs, destination, frozenset(tiers), frozenset(datasets), (*warnings,))

    def _wanted(self, spec: WorkloadSpec, team: str) -> Iterator[_Wanted]:
        for name, url in spec.inputs.items():
            yield _Wanted(("inputs", name), name, url, is_dataset=False)
        datasets, asked = self.config.datasets, spec.datasets or ()
        views = [datasets[name].view for name in asked] if spec.accept_views else []
        for name in dict.fromkeys([*asked, *filter(None, views)]):
            if (dataset_url := datasets[name].url) and may_read(self.config, team, name):
                yield _Wanted(("datasets",), name, dataset_url, is_dataset=True)

    def _look_up(self, wanted: _Wanted, team: str) -> tuple[ResolvedInput, RemoteUrl]:
        """Return an input as it is now, and its URL as the hub spells it after any renaming."""
        if (team, wanted.url) not in self._found:
            try:
                self._found[team, wanted.url] = self._list(parse_remote_url(wanted.url), team)
            except BurstlaneError as error:
                raise KeyProblem(wanted.key, str(error)) from None
        resolved, url = self._found[team, wanted.url]
        return replace(resolved, name=wanted.name, is_dataset=wanted.is_dataset), url

    def _list(self, url: RemoteUrl, team: str) -> tuple[ResolvedInput, RemoteUrl]:
        self._refuse_stores(url)
        place, keys = self._place(url), self.team_secrets(team, KEY_NAMES[url.scheme])
        listing = open_source(place, keys, self.pinned.get(str(url)), patient=False).listing()
        version = listing.commit or hashlib.sha256(repr((url, listing)).encode()).hexdigest()[:24]
        resolved = ResolvedInput("", place, listing.size, version, has_keys=bool(keys))
        return resolved, url._replace(root=listing.root or url.root)

    def _destination(self, spec: WorkloadSpec, team: str, folder: str) -> RemotePlace:
        url = parse_remote_url(f"{spec.outputs_url}/{folder}")
        try:
            self._refuse_stores(url)
            if dataset := next(self._datasets_at(url), None):
                raise InputError(f"this lies in the dataset {dataset}. Name another prefix.")
            names = KEY_NAMES[url.scheme]
            if not self.team_secrets(team, names):
                raise InputError(
                    f"team {team} has no keys to write to {spec.outputs_url}. Its admin can store "
                    f"them with `burstlane secret set --team {team}`: {', '.join(names[:2])}."
                )
            return self._place(url)
        except InputError as error:
            raise KeyProblem(("outputs",), str(error)) from None

    def _place(self, url: RemoteUrl) -> RemotePlace:
        """Return how a URL is reached and where it lies, from the config or else from its cloud."""
        if url.is_on_hub:
            return RemotePlace(str(url), self.config.hub)
        listed = [known for known in self.config.buckets if parse_remote_url(known.url).holds(url)]
        if url.scheme == "az" and not listed:
            raise InputError(
                f"az://{url.root} does not say which storage account it is in. Have it listed in "
                "the config's `buckets`, with its `account`."
            )
        unlisted = PoolStore.model_construct(url=f"{url.scheme}://{url.root}")
        bucket = max(listed, key=lambda known: len(known.url), default=unlisted)
        found = locate(self.config, bucket)
        if found.problem and url.scheme == "s3" and not bucket.endpoint:
            raise InputError(
                f"S3 does not say where {url.root} is: {found.problem.rstrip('.')}. If it is on "
                "another server, have it listed in the config's `buckets`, with its `endpoint`."
            )
        where = (found.region, found.country, found.on_prem)
        return RemotePlace(str(url), bucket.endpoint, bucket.account, *where)

    def _datasets_at(self, url: RemoteUrl) -> Iterator[str]:
        """Yield the config's datasets of which the URL names all or a part."""
        for name, dataset in self.config.datasets.items():
            places = map(remote_url_or_none, [dataset.url or "", *dataset.copies.values()])
            if any(place and place.overlaps(url) for place in places):
                yield name

    def _refuse_stores(self, url: RemoteUrl) -> None:
        config = self.config
        stores = [pool.store.url for pool in config.pools.values() if pool.store]
        stores += [config.server.store] if config.server and config.server.store else []
        for store in filter(None, map(remote_url_or_none, stores)):
            if store.overlaps(url):
                raise InputError(
                    f"this overlaps {store}, where burstlane keeps every team's files. Name "
                    "another prefix. To read a job's outputs, name the job in `after`."
                )
