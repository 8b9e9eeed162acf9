"""A tier says where data may be. An unknown country or tier allows nothing."""

from pydantic import field_validator

from burstlane.model.countries import EU, GROUPS, parse_country
from burstlane.model.yaml.documents import ShortSection
from burstlane.model.yaml.fields import Name, Several

OPEN = "open"
ON_PREM = "on-prem"


class Tier(ShortSection):
    """A place is inside a tier if its country or its pool is listed. A bare list names
    countries.
    """

    bare_keys = ("countries",)
    bare_types = (list, str)
    bare_schema_types = ("array", "string")

    countries: Several[str] = ()
    """Pools in these countries are inside the tier. Give ISO 3166 codes; `EU` and `EEA` stand for
    their members.
    """
    pools: Several[Name] = ()
    """These pools are inside the tier, whatever their country."""

    @field_validator("countries")
    @classmethod
    def _expand(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        groups = (GROUPS.get(name.upper()) or {parse_country(name)} for name in names)
        return tuple(sorted(frozenset().union(*groups)))


BY_COUNTRY = {"uk-only": Tier(countries=("GB",)), "uk-or-eu": Tier(countries=("GB", *EU))}
BUILT_IN = (ON_PREM, *BY_COUNTRY, OPEN)
