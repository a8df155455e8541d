"""Recognises the framing of other schema registries than Confluent's, for messages."""

import re

_FRAMINGS = {
    # The header's version, whether the rest is compressed, and a UUID.
    re.compile(rb"\x03[\x00\x05].{16}", re.DOTALL): (
        "AWS Glue's. Have the producer use Confluent's serializers and a registry with "
        "Confluent's API, or copy the topic to plain JSON"
    ),
    # 0 and an id of 8 bytes, whose first half Confluent's framing takes for the id 0.
    re.compile(rb"\x00{5}(?!\x00{4}).{4}", re.DOTALL): (
        "Apicurio's, with an id of 8 bytes. Have the producer write the content id in 4 bytes "
        "(Legacy4ByteIdHandler, use-id=contentId), and give Apicurio's ccompat API as "
        "schema_registry.url"
    ),
}


def foreign_framing(record: bytes) -> str | None:
    """Return whose framing a record seems to have and what to do, if it is another registry's."""
    for pattern, advice in _FRAMINGS.items():
        if pattern.match(record):
            return f"the record lacks Confluent's framing, and looks like {advice}"
    return None
