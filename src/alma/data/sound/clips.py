"""WAV and FLAC files, decoded by libsndfile, as clips of one rate and one length."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from alma.data.data_options import OWN, DataOptions
from alma.data.folders import name_in
from alma.data.samples import Samples, check_size
from alma.data.sound.sound_files import count_frames, opened, unreadable
from alma.data.temporary_copies import StoredArrays
from alma.errors import AlmaError
from alma.notes import Caution, Conversion, Note, NotesByName
from alma.progress import Progress

HIGHEST_RATE = 768_000
_LOUDEST = 4
"""Floating-point files often pass ±1 a little. Far beyond that, their scale is another."""


@dataclass(frozen=True)
class _Clip:
    path: Path
    rate: int
    channels: int
    frames: int

    def length_at(self, rate: int) -> int:
        return -(-self.frames * rate // self.rate)


def open_sounds(paths: list[Path], root: Path, reading: DataOptions, progress: Progress) -> Samples:
    """Decode and convert every file once, into a temporary file."""
    reading.refuse("sounds", "crops", "layout", "pixel_range")
    remarks, clips = NotesByName(), list[_Clip]()
    for path in paths:
        if len(clips) != reading.limit:
            with remarks.skipping(name_in(root, path), reading.skip_unreadable):
                clips.append(_header(path))
    if (reading.sample_rate or 0) > HIGHEST_RATE:
        raise AlmaError(f"--sample-rate is over the limit of {HIGHEST_RATE:,}. Give a lower one.")
    rate = reading.sample_rate or max((clip.rate for clip in clips), default=1)
    channels = reading.channels or max((clip.channels for clip in clips), default=1)
    length = _length([clip.length_at(rate) for clip in clips], reading)
    check_size(str(root), 1, (channels, length))
    spool, kept = StoredArrays(), []
    for number, clip in enumerate(clips, 1):
        with remarks.skipping(name_in(root, clip.path), reading.skip_unreadable):
            values, said = _converted(clip, rate, channels, length)
            spool.append(values)
            kept.append(clip.path)
            remarks.add(name_in(root, clip.path), said)
        progress(number / len(clips))
    if not kept:
        raise AlmaError(f"{root} holds no readable sound. Give WAV or FLAC files.")
    samples = Samples(
        len(kept),
        (channels, length),
        lambda indices: torch.from_numpy(spool.stacked(indices)),
        bounded=False,
        name=lambda index: name_in(root, kept[index]),
        notes=remarks.notes(),
    )
    limits = {"bounds": tuple(torch.tensor([[[-1.0]], [[1.0]]], dtype=torch.float64))}
    return replace(samples, files=paths, path_of=kept.__getitem__, sample_rate=rate, limits=limits)


def _length(lengths: list[int], reading: DataOptions) -> int:
    if reading.sides is None and (reading.size != OWN or len(set(lengths)) < 2):
        return min(lengths, default=1)
    if reading.sides is None or reading.sides[0] != reading.sides[1]:
        raise AlmaError(
            "Sounds are cut to one length. Give it in samples, as in "
            f"--size {min(lengths, default=16000)}."
        )
    return reading.sides[0]


def _header(path: Path) -> _Clip:
    with opened(path) as file:
        clip = _Clip(path, file.samplerate, file.channels, count_frames(file))
    if not clip.frames:
        raise unreadable(path, "holds no sound")
    if clip.rate > HIGHEST_RATE:
        raise unreadable(path, f"has {clip.rate:,} samples a second, over {HIGHEST_RATE:,}")
    return clip


def _converted(clip: _Clip, rate: int, channels: int, length: int) -> tuple[np.ndarray, list[Note]]:
    """Return channels × length, and remarks on how that differs from the file."""
    # The resampling filter reaches 10 samples, at the lower rate, past the last one that is kept.
    wanted = math.ceil((length + 11) * clip.rate / rate) + 11
    with opened(clip.path) as file:
        values = file.read(min(wanted, clip.frames), "float32", always_2d=True).T
    peak, remarks = float(abs(values).max(initial=0)), []
    if not peak <= _LOUDEST:
        raise unreadable(clip.path, f"has a sample of {peak:g}, and sounds must lie in [-1, 1]")
    if peak > 1:
        remarks.append(Note(Caution.PEAKS))
    if clip.channels != channels:
        values = values.mean(0, keepdims=True)
        copied = Note.of(Conversion.MONO_COPIED, channels=channels)
        remarks.append(Note(Caution.CHANNELS) if clip.channels > 1 else copied)
    if clip.rate != rate:
        from scipy.signal import resample_poly  # slow to import

        values = resample_poly(values, rate, clip.rate, axis=1)
        remarks.append(Note.of(Conversion.RESAMPLED, rate=rate))
    if clip.length_at(rate) > length:
        remarks.append(Note.of(Caution.END_OF_SOUND, length=length, seconds=length / rate))
    if values.shape[1] < length:
        remarks.append(Note.of(Conversion.SILENCE_ADDED, length=length, seconds=length / rate))
    result = np.zeros((channels, length), np.float32)
    result[:, : values.shape[1]] = values[:, :length].clip(-1, 1)
    return result, remarks
