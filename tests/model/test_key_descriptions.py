"""The reference is made from the keys' descriptions, so every key needs one."""

import pytest

from burstlane.cli.commands.work.files import schema_of


@pytest.mark.parametrize("file_format", ["config", "workload"])
def test_every_key_is_described_in_sentences(file_format):
    schema = schema_of(file_format)
    sections = {file_format: schema, **schema["$defs"]}
    undescribed = [
        f"{name}.{key}"
        for name, section in sections.items()
        for key, field in section.get("properties", {}).items()
        if not field.get("description", "").endswith(".")
    ]
    assert undescribed == [], "Give each of these fields a docstring that ends with a full stop."
