"""Write the self-contained page of any run, from its folder alone."""

from pathlib import Path
from typing import Any

from alma.atomic import write_bytes
from alma.auditing.store.contents import REPORT_FILE, SUMMARY_FILE
from alma.auditing.store.files import read_result
from alma.auditing.store.run_store import RunStore
from alma.auditing.summary import Summary
from alma.defence.defence_summary import DefenceSummary
from alma.errors import AlmaError
from alma.paper.compare.comparison import Comparison
from alma.report.audit_page import audit_page
from alma.report.comparison_page import comparison_page
from alma.report.defence_page import defence_page

_PAGES: dict[str, Any] = {
    "audit": (audit_page, Summary),
    "compare": (comparison_page, Comparison),
    "defend": (defence_page, DefenceSummary),
}


def write_report(folder: Path) -> Path:
    """Build the report of a finished run again, and return its path."""
    store = RunStore(folder)
    if (kind := store.record()["kind"]) not in _PAGES:
        raise AlmaError(
            f"{folder} comes from `alma {kind}`, which has no report. Audit it instead."
        )
    with store.locked():
        if not store.has(SUMMARY_FILE):
            raise AlmaError(
                f"The run in {folder} is unfinished. Repeat its command to continue it."
            )
        write_page(store)
    return folder / REPORT_FILE


def write_page(store: RunStore) -> None:
    build, kind = _PAGES[store.record()["kind"]]
    page = build(store, read_result(store.folder / SUMMARY_FILE, kind))
    write_bytes(store.output(REPORT_FILE), page.encode(errors="replace"))
