"""The limits on how much memory a model file may claim."""

from grukit.errors import ModelError

MAX_BYTES = 2**32  # for grukit's own file, and for all that is unpacked or computed from a foreign one
# A foreign file may unpack to SPARE_BYTES plus GROWTH times its own size.
SPARE_BYTES, GROWTH = 2**27, 64


def check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ModelError(f"{what} takes {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")


def check_growth(what: str, size: int, stored: int) -> None:
    """Call this before making `size` bytes in all from a file that holds `stored` bytes."""
    if size > SPARE_BYTES + GROWTH * stored:
        raise ModelError(f"{what} would take {size // 2**20:,} MiB, far more than the file holds")
    check_size(what, size)
