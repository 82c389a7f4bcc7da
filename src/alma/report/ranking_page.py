"""The page that ranks several models."""

from pathlib import Path

from matplotlib.figure import Figure

from alma import drawing
from alma.atomic import write_bytes
from alma.auditing.ranked import Ranking
from alma.errors import AlmaError
from alma.report.next_step import next_step
from alma.report.rendering import render
from alma.text import printable

_MARK = b'<h1 id="verdict" data-page="alma ranking">'


def write_ranking(ranking: Ranking, command: str, path: Path) -> None:
    if path.exists() and (path.is_dir() or _MARK not in path.read_bytes()):
        raise AlmaError(f"{path} is in the way, and is no ranking. Give another file as --out.")
    doubted = [entry for entry in ranking.entries if not entry.sound]
    following = (doubted or ranking.entries)[0]
    page = render(
        "ranking.html",
        ranking.entries[0].summary,
        ranking=ranking,
        command=command,
        doubted=doubted,
        following=following,
        step=next_step(following.summary),
        chart=drawing.embedded(_clean_against_attacked(ranking)),
    )
    write_bytes(path, page.encode(errors="replace"))


def _clean_against_attacked(ranking: Ranking) -> Figure:
    figure, axes = drawing.new_chart(5.4, 3.6)
    for entry in ranking.entries:
        point, colour = (
            (entry.clean, entry.attacked),
            drawing.ATTACK if entry.sound else drawing.NOISE,
        )
        axes.plot(*point, "o" if entry.sound else "x", color=colour, markersize=8)
        label = printable(entry.folder)[-24:]
        axes.annotate(
            label,
            point,
            (0, 8),
            textcoords="offset points",
            ha="center",
            fontsize=9,
            parse_math=False,
        )
    axes.margins(0.18)
    better = "higher" if ranking.higher_is_better else "lower"
    axes.set_xlabel(ranking.clean)
    axes.set_ylabel(f"{printable(ranking.attacked)}\n({better} is better)", parse_math=False)
    return figure
