"""Self-contained HTML reports, built from a run folder alone."""

from pathlib import Path

from alma.errors import AlmaError
from alma.report.audit import audit_page
from alma.report.comparison import comparison_page
from alma.report.defence import defence_page
from alma.store import run_store as runs
from alma.store.files import write_bytes

_PAGES = {"audit": audit_page, "compare": comparison_page, "defend": defence_page}


def write_report(folder: Path) -> Path:
    """Build the report of a finished run, and return its path."""
    kind = runs.kind_of(folder)
    if kind not in _PAGES:
        raise AlmaError(
            f"{folder} comes from `alma {kind}`, which has no report. Audit it instead."
        )
    if not (folder / runs.SUMMARY_FILE).exists():
        raise AlmaError(f"The run in {folder} is unfinished. Repeat its command to continue it.")
    write_bytes(folder / runs.REPORT_FILE, _PAGES[kind](folder).encode(errors="replace"))
    return folder / runs.REPORT_FILE
