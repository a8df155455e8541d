"""Weights of formats 1 and 2, which have the tensors of format 3 but no corrections."""

from typing import Any

OLD_CHECKED = ("bias", "linear_keys", "linear", "factor_keys", "factors")
"""Their checksum covers the bytes of these, in this order, and no names."""


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """The spec had only the id's last part. `each` and all the parts stood beside it, if at all."""
    spec = header["spec"]
    events = {"id": header.get("id") or [spec["id"]], "each": header.get("each")}
    return header | {"requires": [], "spec": spec | events}
