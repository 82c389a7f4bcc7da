"""What Pillow does not read of a TIFF file, or reads wrongly, as told by its tags."""

import re
from collections.abc import Iterator
from typing import Any

from PIL.ExifTags import Base as Tag

from alma.errors import AlmaError

UNKNOWN = (
    "Pillow reads no TIFF with floating-point colour, floats of 16 or 64 bits, or many bands; "
    "save those as an .npy array. "
)


def unread_parts(tags: Any) -> Iterator[str]:
    if 0 in tags.get(Tag.ExtraSamples, ()):
        yield "Extra samples (channels beyond the colours) were left out of"
    if tags.get(Tag.SubIFDs):
        yield "Sub-images (SubIFDs) were left out of"
    # ImageJ lists only the first page of a large stack, and counts the rest in its description.
    stack = re.match(r"(?s)ImageJ=.*\nimages=(\d+)", str(tags.get(Tag.ImageDescription)))
    if stack and stack[1] != "1" and not tags.next:
        yield "All pages (slices) after the first were left out of"


def refuse_garbled(tags: Any, what: str) -> None:
    """Pillow gives wrong values for two layouts, with no error."""
    if tags is None:
        return
    bits, compressed = max(tags.get(Tag.BitsPerSample, (1,))), tags.get(Tag.Compression, 1) != 1
    signed = 2 in tags.get(Tag.SampleFormat, ())
    if compressed and tags.prefix == b"MM" and (bits == 32 or (bits == 16 and signed)):
        layout, remedy = f"big-endian and compressed, with {bits} bits", "without compression"
    elif (
        not compressed
        and tags.get(Tag.PlanarConfiguration) == 2
        and (bits in (2, 4, 16) or tags.get(Tag.PhotometricInterpretation) == 0)
    ):
        layout, remedy = "stored in separate planes", "with compression"
    else:
        return
    raise AlmaError(
        f"{what} is {layout}, which Pillow misreads. Save it {remedy}, or leave such files out "
        "with --skip-unreadable."
    )
