"""The figures of docs/replication.md."""

from matplotlib.figure import Figure

from alma import drawing
from alma.report import comparison_page
from benchmarks.replication import mechanism, protocol
from benchmarks.replication.cells import Cell, by_seed

_MARKERS_AND_LABELS = {
    "output": ("v", "output (Eq. 2)"),
    "authors-output": ("s", "the authors' output attack"),
    "latent": ("^", "latent"),
    "lma": ("D", "LMA"),
    "alma": ("o", "ALMA"),
}
_STYLES = {
    name: {"color": comparison_page.STYLES[name][0], "marker": marker, "label": label}
    for name, (marker, label) in _MARKERS_AND_LABELS.items()
}


def steps() -> Figure:
    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    signs = Cell(protocol.random_signs, protocol.LONG_RUN).result()
    titles = {"error": "The authors' measure, ‖Y(x′) − x′‖", "damage": "Damage, ‖Y(x′) − Y(x)‖"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method in protocol.METHODS:
            found = [protocol.of_the_long_run(method, mark)[measure] for mark in protocol.MARKS]
            axes.plot(protocol.MARKS, found, markersize=4, **_STYLES[method])
        axes.axhline(signs[measure], color=drawing.NOISE, linestyle="--", label="random signs")
        axes.set(title=title, xscale="log", xlabel="Adam steps")
    return _with_legend(figure)


def kappa() -> Figure:
    """Each line is the mean over the seeds, and its band their range."""
    figure = Figure(figsize=(8.4, 5.4), layout="constrained")
    grid = figure.subplots(len(mechanism.SPECTRA), 2, sharex=True, sharey=True)
    for row, spectrum in zip(grid, mechanism.SPECTRA, strict=True):
        cases = [(mechanism.climbs, spectrum, factor) for factor in mechanism.FACTORS]
        kappas = [by_seed("kappa", *case).mean() for case in cases]
        for axes, stepping in zip(row, ("plain", "normalised"), strict=True):
            for name in mechanism.OBJECTIVES:
                found = [by_seed(f"{stepping} {name}", *case) for case in cases]
                axes.plot(kappas, [each.mean() for each in found], markersize=4, **_STYLES[name])
                band = [each.min() for each in found], [each.max() for each in found]
                axes.fill_between(kappas, *band, color=_STYLES[name]["color"], alpha=0.15, lw=0)
            axes.set(title=f"{stepping.capitalize()} steps, {spectrum} spectrum", xscale="log")
    figure.supxlabel("κ of the decoder's first layer")
    figure.supylabel("Damage")
    return _with_legend(figure)


FIGURES = (steps, kappa)


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure
