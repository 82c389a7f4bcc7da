"""Write the inputs that a proof left open, so that another verifier can go on."""

from importlib.util import find_spec

from alma.atomic import write_bytes
from alma.auditing.job import Job
from alma.auditing.store.shards import Shards
from alma.errors import first_line, raise_if_out_of_memory
from alma.proofs.vnnlib.writing import as_property, can_be_stated, score_as_onnx
from alma.search.attack import Attack

MOST_WRITTEN = 200
NETWORK = "open/score.onnx"


def write_open_inputs(job: Job, attack: Attack, shards: Shards) -> None:
    problem, scores, store = attack.problem, shards.scores(), shards.store
    if scores.proved is None or not (can_be_stated(problem) and find_spec("onnx")):
        return
    is_broken = problem.goal.met(scores.score) | problem.goal.met(scores.clean_score)
    indices = scores.index[~is_broken & ~scores.proved.bool()][:MOST_WRITTEN].tolist()
    if not indices:
        return
    try:
        network = score_as_onnx(problem, attack.inputs(indices[:1]))
    except Exception as error:  # the exporter's errors share no narrower class
        raise_if_out_of_memory(error)
        job.reporter.warn(f"The open inputs were not written as ONNX ({first_line(error)}).")
        return
    write_bytes(store.output(NETWORK), network)
    for index in indices:
        text = as_property(problem, attack.inputs([index]), index)
        write_bytes(store.output(f"open/{shards.number:02}-{index:09}.vnnlib"), text.encode())
