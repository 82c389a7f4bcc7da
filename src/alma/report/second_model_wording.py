"""What a report says of a model behind the autoencoder."""

from alma.auditing.summary import Summary
from alma.report.verdict import counted, score

_MOST_NAMED = 3


def sentences(summary: Summary) -> list[str]:
    result, said = summary.headline, []
    if result.answers:
        named = [f"{each.before} → {each.after}" for each in result.answers[:_MOST_NAMED]]
        said.append(f"Among the changed answers: {'; '.join(named)}.")
    if (alone := result.without_model) is None:
        return said
    opening = "With no autoencoder in front, the same attacker"
    some = f" On those {alone.inputs:,} {summary.kind.noun}" * (alone.inputs < result.images)
    if alone.succeeded is None:
        without, own = (score(summary, s) for s in (alone.mean_score, alone.mean_score_with))
        said.append(f"{opening} reaches a {summary.origin.goal.quantity} of {without}.")
    else:
        words, own = counted(summary), f"{alone.succeeded_with:,} of {alone.candidates_with:,}"
        count = f"{alone.succeeded:,} of {alone.candidates:,} {words.candidates}"
        said.append(f"{opening} has {count} {words.outcome}.")
    said[-1] += f"{some}, it is {own} with the autoencoder." * bool(some)
    return said
