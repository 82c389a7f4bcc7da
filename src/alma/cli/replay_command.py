"""`alma replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context

from alma.api.replaying import as_it_was_asked
from alma.auditing.baseline import Finished
from alma.auditing.replay_run import run_replay
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.findings import show_audit
from alma.cli.inputs import open_job
from alma.cli.terminal import working
from alma.data import DataOptions
from alma.loading.named_goals import Question
from alma.option_groups import takes
from alma.problem.threats.threat import Threat


@takes(Threat, "through")
@takes(Question)
@takes(o.Running)
@takes(DataOptions, "columns")
@takes(o.Loading)
def replay(
    context: Context,
    run: Annotated[Path, Argument(help="The folder of an audit.")],
    model: o.Model,
    data: Annotated[str | None, Argument(help="Its data, if not the file that it names.")] = None,
    out: Annotated[Path, "The folder to write."] = Path("replay"),
    **options: Any,
) -> None:
    """Score a run's stored changes on another model, with no search, and set the two side by side.

    Example: alma replay run detector_int8.tflite --out on-the-chip
    """
    earlier = Finished.open(run)
    names = ("goal", "threshold", "error", "normal", "alarm", "through", "columns")
    data, eps, asked = as_it_was_asked(earlier, data, {name: options[name] for name in names})
    job = open_job(context, data=data, eps=eps, mixed_sizes=True, **asked)
    # With the whole question, from which the report makes its next step.
    spelt = earlier.summary.origin.call.only(
        asked.keys() - {each.name for each in job.call.options}
    )
    arguments, every = (str(run), model, data), spelt.options + job.call.options
    job = replace(job, call=replace(job.call, arguments=arguments, options=every))
    with working("Replaying") as progress:
        done = run_replay(job, earlier, out, options["overwrite"], progress)
    if options["json"]:
        terminal.print_json(done.summary)
    else:
        show_audit(done.summary, out)
