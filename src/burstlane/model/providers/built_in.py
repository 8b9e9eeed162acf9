"""This module lists the providers that come with burstlane.

`burstlane.clouds.registry` adds the installed ones.
"""

from collections.abc import Mapping

from burstlane.model.config.pools import BurstPool
from burstlane.model.providers.aws import AwsPool
from burstlane.model.providers.azure import AzurePool
from burstlane.model.providers.gcp import GcpPool
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.providers.provider import BucketKind
from burstlane.model.providers.sandbox import SandboxPool

# The pool type for each value of `cloud`.
CloudTypes = Mapping[str, type[BurstPool]]

_POOL_TYPES: tuple[type[BurstPool], ...] = (AwsPool, GcpPool, AzurePool, SandboxPool, ManagedPool)
BUILT_IN_CLOUDS: CloudTypes = {pool_type.provider.name: pool_type for pool_type in _POOL_TYPES}

# The provider and the kind of bucket behind each scheme of a store's URL.
BUCKET_PROVIDERS = {
    provider.bucket.scheme: provider
    for provider in (pool_type.provider for pool_type in _POOL_TYPES)
    if provider.bucket
}
BUCKET_KINDS: Mapping[str, BucketKind] = {
    scheme: provider.bucket for scheme, provider in BUCKET_PROVIDERS.items() if provider.bucket
}
