"""Open a WAV or FLAC file through libsndfile, for all that it holds, whatever its header counts."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alma.errors import AlmaError
from alma.file_kinds import require_kind

_SKIP = "leave such files out with --skip-unreadable."
_HEADER = 2**16
_UNKNOWN_LENGTH = 2**31 - 2**13
"""A program that writes WAV to a pipe cannot know the length, and gives about 2³¹ or 2³²."""


class _Uncounted(io.FileIO):
    """A file whose header says that its length is unknown, so that it is read to its end."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._place, self._unknown = _count_to_ignore(path)

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        for place, byte in enumerate(self._unknown, self._place - start):
            if 0 <= place < count:
                buffer[place : place + 1] = bytes([byte])
        return count


def _count_to_ignore(path: Path) -> tuple[int, bytes]:
    """Return where a header's count is, and what stands for unknown; nothing if it is right."""
    with path.open("rb") as file:
        head, size = file.read(_HEADER), path.stat().st_size
        if head.startswith((b"fLaC", b"ID3")) and b"fLaC" in head:
            return head.index(b"fLaC") + 22, bytes(4)
        place = head.find(b"data") + 4
        if not head.startswith(b"RIFF") or not 12 < place <= len(head) - 4:
            return 0, b""
        whole, counted = (struct.unpack_from("<I", head, at)[0] for at in (4, place))
        end = place + 4 + counted
        # Some programs count the header twice, by a few bytes.
        if counted < _UNKNOWN_LENGTH and min(end, whole + 8) > size + 44:
            raise unreadable(path, "is truncated: it is shorter than its header says")
        file.seek(min(end, size))
        more_sound = size - end > 8 and not _begins_a_chunk(file.read(9), size - end)
    return (place, b"\xff" * 4) if more_sound else (0, b"")


def _begins_a_chunk(start: bytes, left: int) -> bool:
    start = start.removeprefix(b"\0")  # which pads a chunk of odd length
    if start.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return True
    return bool(re.match(rb"[ -~]{4}", start)) and struct.unpack_from("<I", start, 4)[0] <= left


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    import soundfile  # here, so that a missing libsndfile stops nobody who has no sounds

    class InOrder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # or it would seek after each read, which fails at an unknown end

    try:
        with _Uncounted(path) as stream, InOrder(stream) as file:
            yield file
    except (OSError, soundfile.SoundFileError) as error:
        require_kind(path, ("wav", "flac"), f"Save it as WAV or FLAC, or {_SKIP}")
        cause = getattr(error, "error_string", None) or str(error)
        raise unreadable(path, f"is truncated or not a readable sound ({cause})") from error


def count_frames(file: Any) -> int:
    if file.format != "FLAC":
        return file.frames
    count = 0
    while read := len(file.read(2**16, "int16")):
        count += read
    return count


def unreadable(path: Path, why: str) -> AlmaError:
    return AlmaError(f"{path} {why}. Replace it, or {_SKIP}")
