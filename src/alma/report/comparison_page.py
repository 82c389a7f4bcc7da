"""The page of a comparison, and its figures as files for a paper."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from alma import drawing
from alma.atomic import write_bytes
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import read_scores
from alma.data.array.line_plots import Arrays
from alma.data.examples import Examples
from alma.data.image import picture_panels
from alma.drawing import Panel
from alma.paper.compare.comparison import AUTHORS_OUTPUT, Cell, Comparison
from alma.report import charts, wording
from alma.report.layer_charts import kappa_per_layer
from alma.report.rendering import render
from alma.tensor_files import read_tensors

STYLES = {
    "latent": ("#1d4ed8", "^-"),
    "output": ("#0f9488", "v-"),
    AUTHORS_OUTPUT: ("#7e22ce", "v--"),
    "lma": ("#a16207", "D-"),
    "alma": (drawing.ATTACK, "o-"),
    "auto": (drawing.INK, "x:"),
}
"""Each objective's colour, and its marker and line."""


def comparison_page(store: RunStore, summary: Comparison) -> str:
    budgets = sorted({cell.eps for cell in summary.results})

    def published(figure: Figure, name: str) -> str:
        for kind in ("pdf", "png"):
            write_bytes(store.output(f"figures/{name}.{kind}"), drawing.encoded(figure, kind))
        return drawing.embedded(figure)

    sections = []
    for number, mode in enumerate(dict.fromkeys(cell.mode for cell in summary.results), 1):
        cells = [cell for cell in summary.results if cell.mode == mode]
        largest = [cell for cell in cells if cell.eps == budgets[-1]]
        best = _best_of_each_objective(largest)
        grid = _grid(store.folder, best) if summary.pictures else None
        sections.append(
            {
                "mode": mode,
                "rows": {c.label: [_find(cells, c.label, eps) for eps in budgets] for c in largest},
                "curve": published(_curve(summary, cells, best), f"{number:02}-{mode}-damage"),
                "boxes": published(
                    _boxes(summary, store.folder, largest), f"{number:02}-{mode}-boxes"
                ),
                "grid": grid and published(grid, f"{number:02}-{mode}-reconstructions"),
                "lines": [] if grid else [(c.label, _line_plots(store.folder, c)) for c in best],
            }
        )
    layers = summary.conditioning.layers
    return render(
        "comparison.html",
        summary,
        budgets=budgets,
        sections=sections,
        kappas=published(kappa_per_layer(layers), "00-kappa") if layers else "",
    )


def _find(cells: Sequence[Cell], label: str, eps: float) -> Cell:
    return next(cell for cell in cells if (cell.label, cell.eps) == (label, eps))


def _best_of_each_objective(cells: Sequence[Cell]) -> list[Cell]:
    best: dict[str, Cell] = {}
    for cell in cells:
        if (
            cell.weighting == "kappa"
            and cell.mean_gain > best.setdefault(cell.objective, cell).mean_gain
        ):
            best[cell.objective] = cell
    return list(best.values())


def _curve(summary: Comparison, cells: Sequence[Cell], best: Sequence[Cell]) -> Figure:
    points = ({c.eps: c.mean_score for c in cells if c.label == b.label} for b in best)
    lines = [charts.Line(b.label, next(points), *STYLES[b.objective]) for b in best]
    noise = charts.Line(
        wording.noise_label(summary),
        {c.eps: c.mean_noise_score for c in cells},
        drawing.NOISE,
        "s--",
    )
    return charts.against_eps(summary, [*lines, noise], clean=None)


def _boxes(summary: Comparison, folder: Path, cells: Sequence[Cell]) -> Figure:
    figure, axes = drawing.new_chart(5.2, 0.8 + 0.21 * len(cells))
    scores = [read_scores(folder / cell.file).score for cell in cells]
    drawn = axes.boxplot(
        [values[values.isfinite()].numpy() for values in scores],
        orientation="horizontal",
        widths=0.65,
        patch_artist=True,
        showfliers=False,
        medianprops={"color": "white"},
    )
    for box, cell in zip(drawn["boxes"], cells, strict=True):
        box.set_color(STYLES[cell.objective][0])
    axes.set_yticks(range(1, len(cells) + 1), [cell.label for cell in cells], fontsize=8.5)
    axes.invert_yaxis()
    axes.set_xlabel(
        ", ".join(filter(None, (summary.origin.goal.quantity, summary.origin.goal.unit)))
    )
    return figure


def _grid(folder: Path, cells: Sequence[Cell]) -> Figure:
    """A column for each method, and for each image a row of inputs and one of outputs."""
    stored = [read_tensors(folder / cell.file) for cell in cells]
    columns = [("no attack", stored[0]["original"], stored[0]["original_output"])]
    columns += [
        (c.label, s["attacked"], s["attacked_output"]) for c, s in zip(cells, stored, strict=True)
    ]
    rows = 2 * len(columns[0][1])
    figure = Figure(figsize=(0.3 + 1.2 * len(columns), 0.3 + 1.2 * rows), layout="constrained")
    grid = figure.subplots(rows, len(columns), squeeze=False)
    for column, (label, *images) in enumerate(columns):
        grid[0, column].set_title(label.replace(" (", "\n("), fontsize=8)
        for row in range(rows):
            shown = picture_panels.as_picture(images[row % 2][row // 2])
            grid[row, column].imshow(shown.convert("RGB"), interpolation="none")
            grid[row, column].set(xticks=[], yticks=[], frame_on=False)
            grid[row, 0].set_ylabel(("input", "output")[row % 2], fontsize=8)
    return figure


def _line_plots(folder: Path, cell: Cell) -> Sequence[Panel]:
    return Arrays().show(Examples.from_named(read_tensors(folder / cell.file)), 0).panels
