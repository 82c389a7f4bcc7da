"""A sentence for each kind of note on the user's data."""

from alma.notes import Caution, Conversion, Note

_MOST_NAMED = 20
_RESIZED = "resized to {width}×{height} (bilinear, antialiased)"
_SPAN = "{length:,} samples ({seconds:.3g} s; --size sets this)"
_WINDOW = "Each window was given as {order}"

SENTENCES: dict[Caution | Conversion, str] = {
    Caution.UNREADABLE_FILES: "Unreadable, and left out",
    Caution.OTHER_FILES: "Files of other kinds were left out",
    Caution.HIDDEN_FOLDERS: "Hidden folders were left out",
    Caution.LINKED_FOLDERS: "Links to folders that were read already were left out",
    Caution.FORBIDDEN_FOLDERS: "Folders that you may not read were left out",
    Caution.RUN_FOLDERS: "Folders that hold a run of alma were left out",
    Caution.FURTHER_ARRAYS: (
        "The file goes on after its first array. Any further arrays were left out"
    ),
    Caution.OTHER_ARRAYS: "The {word} {key} was read. The other {word}s were left out",
    Caution.FRAMES: "All {frames} {which} were left out of",
    Caution.EXTRA_SAMPLES: "Extra samples (channels beyond the colours) were left out of",
    Caution.EDGES: f"Images were centre-cropped and {_RESIZED}, so their edges were left out",
    Caution.COLOUR: "The pictures were turned to grey, so their colour was left out",
    Caution.PEAKS: "Peaks beyond ±1 were left out, by clipping, of",
    Caution.CHANNELS: "Channels were mixed into one, so their differences were left out of",
    Caution.END_OF_SOUND: f"All after the first {_SPAN} was left out of",
    Caution.TITLE: "Text above the header of {file} was left out: {text!r}",
    Caution.BLANK_LINES: "Blank lines in {file} were left out: {count:,}",
    Caution.WORKSHEETS: "The worksheet {chosen} was read. The others were left out",
    Caution.UNKNOWN_HEADINGS: "Of {file}, {headings} was left out",
    Caution.BLANK_SCALING: "The {heading} of {columns} was left out, so it is {default}",
    Caution.NO_COLUMNS: (
        "As --columns was left out, the model got the {count} numeric columns, unscaled and in "
        "the table's order: {columns}"
    ),
    Caution.UNREADABLE_ROWS: "Unreadable rows were left out: {count:,}. The first: {fault}",
    Caution.LEFTOVER_ROWS: "Rows that fill no window of {window} were left out: {count:,}",
    Caution.ROWS_WITHOUT_GROUP: "Rows that name no group were left out: {count:,}",
    Caution.SPLIT_GROUPS: "Groups whose rows lie apart in the table were each joined in order",
    Caution.SHORT_GROUPS: "Groups that are too short to raise an alarm were left out",
    Caution.OTHER_WINDOW_ORDER: (
        f"{_WINDOW}. The model takes both orders. The other was left out, as its squared error is "
        "{other_error:.3g} against {error:.3g}; --layout {other_layout} chooses it"
    ),
    Conversion.LAYOUT: "The array was read as {layout}",
    Conversion.RESIZED: f"Images were {_RESIZED}",
    Conversion.RANDOM_CROPS: (
        "{count} random squares, each {smallest:.0%} to 100% of the shorter side, were cut from "
        "{pictures} pictures and resized to {width}×{height}"
    ),
    Conversion.SERVED_CROPS: (
        "The model is taken to be served at {served} (--serving-size). It was trained on {count} "
        "crops of {width}×{height} from pictures of that size"
    ),
    Conversion.GREY_COPIED: "Grey was copied to 3 channels",
    Conversion.OVER_WHITE: "Transparent pictures were laid over white",
    Conversion.MONO_COPIED: "Mono was copied to {channels} channels in",
    Conversion.RESAMPLED: "Resampled to {rate:,} Hz",
    Conversion.SILENCE_ADDED: f"Silence was added, to reach {_SPAN}, to",
    Conversion.DECIMAL_COMMAS: "Commas in numbers were read as decimal commas",
    Conversion.SCALED: (
        "Each column was read as (value − mean) / std, so eps and damage count in its std"
    ),
    Conversion.WINDOW_ORDER: _WINDOW,
}


def sentence(note: Note) -> str:
    said = SENTENCES[note.kind].format(**dict(note.facts))
    if note.names:
        said += f": {', '.join(note.names[:_MOST_NAMED])}"
    if len(note.names) > _MOST_NAMED:
        said += f" and {len(note.names) - _MOST_NAMED:,} more"
    return f"{said}."
