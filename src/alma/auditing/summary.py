"""An audit's findings, as `summary.json` stores them."""

from dataclasses import dataclass
from typing import Any

from alma.auditing.call import Call
from alma.auditing.rulings import LEAST_EXPLAINED, Baseline, Ruling
from alma.blame.blame_results import Blame, ColumnUse, SwapUse
from alma.data.kind import Kind
from alma.data.kinds import kind_of_data
from alma.data.table.incident_charts import Incidents
from alma.data.table.scaled_column import Column
from alma.gradients.blocker import Blocker
from alma.paper.conditioning.measured import Conditioning
from alma.problem.goals.words import GoalWords
from alma.proofs.proof_results import Shares
from alma.search.check_results import Check, Point
from alma.search.time_plan import TimePlan
from alma.text import number


@dataclass(frozen=True)
class Case:
    """One input's figures, under attack and with none."""

    score: float
    clean_score: float
    psnr: float | None = None
    """Of the output, against the original input."""
    clean_psnr: float | None = None
    real_score: float | None = None
    """For the goal rate: from the length of the stream that the codec really writes."""
    real_clean_score: float | None = None
    answer: str = ""
    """The class that a second model gives."""
    clean_answer: str = ""


@dataclass(frozen=True)
class AnswerChange:
    before: str
    after: str
    inputs: int


@dataclass(frozen=True)
class WithoutModel:
    """The same attack on a second model alone. `*_with` are with the autoencoder in front."""

    inputs: int
    mean_score: float
    mean_score_with: float
    succeeded: int | None = None
    candidates: int | None = None
    succeeded_with: int | None = None
    candidates_with: int | None = None


@dataclass(frozen=True)
class IncidentResult:
    """Times are as the table spells them, and empty if it has none."""

    name: str
    begins: str
    succeeded: bool
    clean_score: float
    score: float
    radius: float | None = None
    alarm_row: int | None = None
    """Where its first alarm is raised with no attack, counted from 1."""
    alarm_time: str = ""
    delay: int | None = None
    """If it was not hidden: by how many rows that alarm was put off."""
    delay_seconds: float | None = None
    delayed_time: str = ""


@dataclass(frozen=True)
class Series:
    """How a table was cut into incidents."""

    window: int | None
    stride: int
    spans: tuple[tuple[int, ...], ...] = ()
    """Where the model's own alarms decided them: the `own` and the `watched` windows of each."""


@dataclass(frozen=True, repr=False)
class BudgetResult:
    """The findings at one eps. A mean is NaN if any image's value is."""

    eps: float
    images: int
    mean_damage: float
    std_damage: float
    median_damage: float
    max_damage: float
    mean_noise_damage: float
    mean_amplification: float
    mean_input_error: float
    """The authors' measure, ‖x_adv − Y(x_adv)‖₂."""
    psnr: float | None
    """Of the attacked reconstructions against the clean ones, from their mean squared error."""
    mean_ssim: float | None
    mean_png_damage: float | None
    non_finite: int
    methods: dict[str, int]
    """How many images each method won."""
    mean_score: float
    mean_noise_score: float
    blockers: tuple[Blocker, ...] = ()
    checks: tuple[Check, ...] = ()
    checked_images: int = 0
    ladder: tuple[Point, ...] = ()
    """The checked images at this budget and at smaller ones."""
    mean_clean_score: float = 0.0
    goal: str = "damage"
    blame: tuple[Blame, ...] = ()
    """The layers, most to blame first."""
    blame_note: str = ""
    """Why `blame` is empty, or what limits it."""
    succeeded: int | None = None
    """With a threshold: how many inputs the attack took across it."""
    already: int | None = None
    """With a threshold: how many inputs started on the attacker's side. They are never wins."""
    attacked_psnr: float | None = None
    """Of the attacked reconstructions against the original inputs."""
    mean_ssim_to_original: float | None = None
    """For the goal quality, like `mean_clean_ssim`, which is with no attack."""
    mean_clean_ssim: float | None = None
    mean_ms_ssim: float | None = None
    """For the goal quality too, on pictures of over 160 pixels."""
    mean_clean_ms_ssim: float | None = None
    answers: tuple[AnswerChange, ...] = ()
    """Up to 200 changes of a classifier's answer, the most common first."""
    without_model: WithoutModel | None = None
    columns: tuple[ColumnUse, ...] = ()
    """The columns that the attacks changed, the most used first."""
    swaps: tuple[SwapUse, ...] = ()
    """The swaps of category that they made, the most used first."""
    steps: int | None = None
    """The most steps that one input was allowed."""
    std_score: float | None = None
    by_noise: int | None = None
    """With a threshold: how many inputs random noise took across it."""
    win_rate: float | None = None
    """For a model that samples: the share of fresh draws on which those inputs stay across it."""
    least_radius: float | None = None
    """With `smallest`, over the inputs that crossed, like `median_radius`."""
    median_radius: float | None = None
    proved: int | None = None
    """With a proof: how many inputs no legal change can take across the threshold."""
    shares: Shares | None = None
    queries: int | None = None
    """For a search by queries: how many it spent, on all the inputs."""
    query_budget: int | None = None
    """The most that one input was allowed."""
    incidents: tuple[IncidentResult, ...] = ()
    """Up to 200, with those most at risk first."""

    def __repr__(self) -> str:
        said = [f"{self.goal} at eps {number(self.eps)}", f"{self.images:,} inputs"]
        if self.succeeded is not None:
            said.append(f"{self.succeeded:,} of {self.candidates:,} succeeded")
        said.append(f"mean score {number(self.mean_clean_score)} → {number(self.mean_score)}")
        return f"<BudgetResult: {', '.join(said)}>"

    @property
    def candidates(self) -> int:
        """How many inputs did not start on the attacker's side of the threshold."""
        return self.images - (self.already or 0)

    @property
    def trusted(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def amplifies(self) -> bool:
        """Whether the output moved clearly further than the input did."""
        return self.mean_amplification > 1.1

    @property
    def point(self) -> Point:
        scores = self.mean_score, self.mean_noise_score
        return Point(self.eps, self.mean_damage, self.mean_noise_damage, *scores)


@dataclass(frozen=True)
class Origin:
    """What is needed to repeat a run."""

    model: str
    data: str
    command: str
    settings: dict[str, Any]
    device: str
    versions: dict[str, str]
    guesses: tuple[str, ...]
    data_notes: tuple[str, ...]
    """What was done to the data on the way in."""
    losses: tuple[str, ...]
    """Those of `data_notes` that tell of something left out."""
    goal: GoalWords
    call: Call
    conditional: bool
    """Whether each input has arguments of its own, and so cannot be cut into crops."""
    from_picture_files: bool
    is_trainable: bool = True
    """False for a model that other code serves, since a defence could not be put into that."""
    returns_score: bool = False
    """Whether the model's output is one score, and no reconstruction."""


@dataclass(frozen=True, repr=False)
class Summary:
    format: int
    trusted: bool
    """Whether every check passed. The damage is a lower bound either way."""
    results: tuple[BudgetResult, ...]
    warnings: tuple[str, ...]
    clean_psnr: float | None
    input_shape: tuple[int, ...]
    pictures: bool
    worst_cases: tuple[str, ...]
    """The names of the rows in `examples.safetensors`, at the largest eps."""
    conditioning: Conditioning
    origin: Origin
    sample_rate: int | None = None
    """In Hz, where the inputs are sounds."""
    explained: float | None = None
    """The share of the inputs' variance that the clean reconstructions explain."""
    column_axis: int | None = None
    """The axis of one input that holds its columns, where it has them."""
    columns: tuple[Column, ...] = ()
    worst: tuple[Case, ...] = ()
    """The figures of `worst_cases`."""
    baseline: Baseline | None = None
    gate: tuple[Ruling, ...] = ()
    proof_refusal: str = ""
    """Why the proof that was asked for could not be tried."""
    unfinished: bool = False
    """Whether an interrupt or the time cut the run short. It is then never trusted."""
    seconds_wanted: float | None = None
    """What the rest of an unfinished run will take."""
    plan: TimePlan | None = None
    series: Series | None = None
    is_replay: bool = False
    """Whether it scores the changes of the run in `baseline`, with no search and no checks."""

    def __repr__(self) -> str:
        return f"<Summary: trusted={self.trusted}, results={list(self.results)}>"

    @property
    def explains_too_little(self) -> bool:
        return self.pictures and self.explained is not None and self.explained < LEAST_EXPLAINED

    @property
    def is_unattacked(self) -> bool:
        """Whether the threat allows nothing. An eps of 0 still allows swaps of category."""
        return self.headline.eps == 0 and not self.origin.settings.get("category")

    @property
    def kind(self) -> Kind:
        if self.series:
            return Incidents(
                self.columns, "stretches" if self.origin.goal.higher_is_worse else "incidents"
            )
        stored = self.input_shape, self.sample_rate, self.columns, self.column_axis
        return kind_of_data(self.pictures, *stored)

    @property
    def candidates(self) -> str:
        """What the inputs that may cross a threshold are called."""
        return self.origin.goal.say(self.origin.goal.phrases.candidates, noun=self.kind.noun)

    @property
    def headline(self) -> BudgetResult:
        return max(self.results, key=lambda result: result.eps)
