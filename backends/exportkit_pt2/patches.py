"""The patch that this backend makes, while it saves a file."""

from exportkit.plugin import Patch

CANONICAL_FORM = Patch(
    ("torch._export.serde.serialize.canonicalize",), "torch would compute it only to throw it away, which is slow."
)
