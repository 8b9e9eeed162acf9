"""The country of each built-in cloud's regions."""

from burstlane.model.providers.built_in import BUILT_IN_CLOUDS

REGIONS = {
    name: kind.provider.regions for name, kind in BUILT_IN_CLOUDS.items() if kind.provider.is_real
}


def country_of(cloud: str, region: str) -> str | None:
    return REGIONS.get(cloud, {}).get(region)


def require_country(cloud: str, region: str) -> str:
    return BUILT_IN_CLOUDS[cloud].provider.require_country(region)
