"""The country of each cloud region. A name's prefix says nothing: eu-west-2 is not in the EU."""

from burstlane.model.errors import InputError, near_miss

_AWS = """
AE me-central-1; AU ap-southeast-2 ap-southeast-4; BH me-south-1; BR sa-east-1;
CA ca-central-1 ca-west-1; CH eu-central-2; CN cn-north-1 cn-northwest-1;
DE eu-central-1 eusc-de-east-1; ES eu-south-2; FR eu-west-3; GB eu-west-2; HK ap-east-1;
ID ap-southeast-3; IE eu-west-1; IL il-central-1; IN ap-south-1 ap-south-2; IT eu-south-1;
JP ap-northeast-1 ap-northeast-3; KR ap-northeast-2; MX mx-central-1; MY ap-southeast-5;
NZ ap-southeast-6; SE eu-north-1; SG ap-southeast-1; TH ap-southeast-7; TW ap-east-2;
US us-east-1 us-east-2 us-west-1 us-west-2 us-gov-east-1 us-gov-west-1; ZA af-south-1
"""
_GCP = """
AU australia-southeast1 australia-southeast2; BE europe-west1; BR southamerica-east1;
CA northamerica-northeast1 northamerica-northeast2; CH europe-west6; CL southamerica-west1;
DE europe-west3 europe-west10; ES europe-southwest1; FI europe-north1; FR europe-west9;
GB europe-west2; HK asia-east2; ID asia-southeast2; IL me-west1; IN asia-south1 asia-south2;
IT europe-west8 europe-west12; JP asia-northeast1 asia-northeast2; KR asia-northeast3;
MX northamerica-south1; NL europe-west4; PL europe-central2; QA me-central1; SA me-central2;
SE europe-north2; SG asia-southeast1; TH asia-southeast3; TW asia-east1;
US us-central1 us-east1 us-east4 us-east5 us-south1 us-west1 us-west2 us-west3 us-west4;
ZA africa-south1
"""
_AZURE = """
AE uaenorth uaecentral; AT austriaeast;
AU australiaeast australiasoutheast australiacentral australiacentral2; BE belgiumcentral;
BR brazilsouth brazilsoutheast; CA canadacentral canadaeast; CH switzerlandnorth switzerlandwest;
CL chilecentral; DE germanywestcentral germanynorth; DK denmarkeast; ES spaincentral;
FR francecentral francesouth; GB uksouth ukwest; HK eastasia; ID indonesiacentral; IE northeurope;
IL israelcentral; IN centralindia southindia westindia jioindiawest jioindiacentral;
IT italynorth; JP japaneast japanwest; KR koreacentral koreasouth; MX mexicocentral;
MY malaysiawest; NL westeurope; NO norwayeast norwaywest; NZ newzealandnorth; PL polandcentral;
QA qatarcentral; SE swedencentral swedensouth; SG southeastasia;
US eastus eastus2 centralus northcentralus southcentralus westcentralus westus westus2 westus3;
ZA southafricanorth southafricawest
"""


def _by_region(table: str) -> dict[str, str]:
    groups = (group.split() for group in table.split(";"))
    return {region: country for country, *regions in groups for region in regions}


REGIONS = {"aws": _by_region(_AWS), "gcp": _by_region(_GCP), "azure": _by_region(_AZURE)}


def country_of(cloud: str, region: str) -> str | None:
    """None for a region that is not known, which no tier but `open` allows."""
    return REGIONS.get(cloud, {}).get(region)


def require_country(cloud: str, region: str) -> str:
    if country := country_of(cloud, region):
        return country
    raise InputError(
        f"{region[:60]!r} is not a known region of {cloud}, so its country is unknown. "
        f"{near_miss(region, REGIONS.get(cloud, {}))}"
    )
