"""Bringing the fields of an older file up to the current format."""

from gpcalib.storage.tree import Fields

__all__ = ["migrate"]

# What format 2 added to each kind of object, with the value that keeps format 1's meaning.
_ADDED_IN_2: dict[str, Fields] = {
    "wrapped emulator": {"vectorised": True, "fingerprint": None, "stated_log": ()},
    # Format 1 wrote out every belief, which makes its discrepancy Σ⊗R and its noise constant.
    "model": {"terms": (), "sites": None, "probed": None, "scale": None},
    "discrepancy": {"rivals": [], "rival_sources": None},
    "posterior": {"record": None, "offset": None},
}


def migrate(version: int, kind: str, fields: Fields) -> Fields:
    if version >= 2:
        return fields
    if kind == "forecast":
        return fields | {"weights": fields["errors"].new_ones(len(fields["errors"]))}
    return fields | _ADDED_IN_2.get(kind, {})
