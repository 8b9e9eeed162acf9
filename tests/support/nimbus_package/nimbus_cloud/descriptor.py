"""All that burstlane may ask about Nimbus without calling it."""

from decimal import Decimal

from burstlane.clouds.cloud import CloudPool, EgressPrices, Provider, Section, SelfDeletion


class NimbusSettings(Section):
    """The settings that only `cloud: nimbus` takes."""

    account: str = "main"
    """The account that is billed."""


class NimbusPool(CloudPool):
    """A pool of Nimbus machines."""

    provider = Provider(
        name="nimbus",
        regions={"thames": "GB", "hudson": "US"},
        zone_pattern="{region}-[0-9]",
        zone_example="{region}-1",
        egress=EgressPrices(same_cloud=Decimal("0.01"), elsewhere=Decimal("0.05")),
        price_tables="nimbus_cloud",
        bill_name="Nimbus Ltd",
        notice_s=45,
        notice_script='curl -fsS --noproxy "*" --max-time 2 "$METADATA/seconds-left"',
        self_deletion=SelfDeletion(
            'delete "$API/machines/$NODE" "$(metadata "Nimbus: yes" /token)"',
            api_url="https://api.nimbus.example",
            needs_identity=False,
        ),
    )

    nimbus: NimbusSettings = NimbusSettings()
    """The account to use on Nimbus."""
