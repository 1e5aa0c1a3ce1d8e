"""The version of the tables, which both databases share. docs/format.md describes them."""

from uuid import uuid4

FORMAT_VERSION = 3
# The error for a process of an earlier release that was connected while the store was migrated.
# It serves as a constraint's name, of which PostgreSQL keeps 63 bytes.
NEWER_FORMAT = f"the store now has format version {FORMAT_VERSION}, which is newer"


def check_version(version: object) -> None:
    """Raise `ValueError` unless `version` is a format that this fanloop reads."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, "
            f"and this fanloop reads versions 1 to {FORMAT_VERSION}"
        )


def new_holder_name(lease: float) -> str:
    """A name for the table of leases. It begins with the lease's length, for others to read."""
    return f"{lease:f}/{uuid4().hex}"
