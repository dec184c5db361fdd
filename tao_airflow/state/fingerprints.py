"""How a cluster is recognised. One cluster can have several addresses, and many clusters the same.

A fingerprint is the API server's URL, the namespace's UID, a mark of the certificate authority, and NAMESPACE=UID. What
could not be read is empty, and what an older release did not save is absent.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Marks(NamedTuple):
    address: str = ""
    uid: str = ""
    authority: str = ""
    namespace: str = ""


def fingerprint_of(address: str, authority: str, namespace: str, uid: str) -> list[str]:
    """Older releases tie together all that share any one mark, so none holds the namespace's name alone."""
    return list(Marks(address, uid, authority, uid and f"{namespace}={uid}"))


def marks_of(fingerprint: Sequence[str]) -> Marks:
    return Marks(*fingerprint[: len(Marks._fields)])


def is_same_cluster(one: Sequence[str], other: Sequence[str]) -> bool:
    """By the address, unless something else decides."""
    ours, theirs = marks_of(one), marks_of(other)
    if ours.uid and ours.uid == theirs.uid:
        return True
    if ours.namespace and ours.namespace.partition("=")[0] == theirs.namespace.partition("=")[0]:
        return False
    if ours.authority and theirs.authority and ours.authority != theirs.authority:
        return False
    return bool(ours.address) and ours.address == theirs.address
