"""The text of a config or workload file, however it was saved."""

import json

from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_FILE_BYTES


def decode(content: bytes | str, filename: str) -> str:
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{filename} is over the limit of 1 MB. Move long text into its own file.")
    if isinstance(content, str):
        return content.removeprefix("\ufeff")
    try:
        # YAML tells its encodings apart by the first bytes, exactly as JSON does.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"{filename}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
