"""Read an audit's summary, whichever release wrote it."""

from dataclasses import replace
from math import prod

from alma.auditing.store import contents, files
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summary import Case, Summary
from alma.data.image import similarity
from alma.tensor_files import read_tensors


def read_summary(store: RunStore) -> Summary:
    return completed(store, files.read_result(store.folder / contents.SUMMARY_FILE, Summary))


def completed(store: RunStore, summary: Summary) -> Summary:
    """Work out from the folder what an older summary does not hold."""
    if summary.worst:
        return summary
    examples = read_tensors(store.folder / contents.EXAMPLES_FILE)
    scores = examples.get("score", examples["damage"])
    pairs = zip(scores.tolist(), examples.get("clean_score", 0 * scores).tolist(), strict=True)
    worst, results = [Case(*pair) for pair in pairs], list(summary.results)
    if summary.clean_psnr is not None:
        for row, case in enumerate(worst):
            outputs = (examples[f"{side}_output"][row] for side in ("attacked", "original"))
            errors = (float((y - examples["original"][row]).square().mean()) for y in outputs)
            worst[row] = Case(case.score, case.clean_score, *map(similarity.psnr, errors))
        for number, result in enumerate(results):
            lengths = Shards(store, number).scores()[0].get("error_to_original")
            if result.attacked_psnr is None and lengths is not None:
                error = float(lengths.square().mean()) / prod(summary.input_shape)
                results[number] = replace(result, attacked_psnr=similarity.psnr(error))
    return replace(summary, worst=tuple(worst), results=tuple(results))
