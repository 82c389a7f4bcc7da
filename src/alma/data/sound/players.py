"""Let a sound and its reconstruction be heard."""

import io
import wave
from dataclasses import replace

from torch import Tensor

from alma.data.array.line_plots import Arrays, by_channel
from alma.data.examples import Examples
from alma.data.kind import Shown
from alma.drawing import Panel, data_uri

_MOST_HEARD = 2
_MOST_SECONDS = 10


class Sounds(Arrays):
    noun = "sounds"
    is_for_the_senses = True
    footnote = "The players hold the first ten seconds, at 16 bits."

    def show(self, examples: Examples, row: int) -> Shown:
        assert self.sample_rate
        heard = _players(examples, row, self.sample_rate) if row < _MOST_HEARD else []
        return replace(super().show(examples, row), sounds=heard)


def _players(examples: Examples, row: int, sample_rate: int) -> list[Panel]:
    """Return a case's four sounds as WAV files, all scaled alike so that none clips."""
    length = _MOST_SECONDS * sample_rate
    heard = [by_channel(part, None)[:2, :length] for part in examples.case(row)]
    heard = [sound.float().nan_to_num(0, 0, 0) for sound in heard]
    peak = max(1.0, *(float(sound.abs().max()) for sound in heard))
    captions = ("Original", "Attacked", "Original’s output", "Attacked output")
    return [
        Panel(
            caption, data_uri(_wav(sound / peak, sample_rate), "wav", "audio"), of_output=place > 1
        )
        for place, (caption, sound) in enumerate(zip(captions, heard, strict=True))
    ]


def _wav(sound: Tensor, sample_rate: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(sound), 2, sample_rate, 0, "NONE", ""))
        file.writeframes((sound.T * 32767).round().short().contiguous().numpy().tobytes())
    return content.getvalue()
