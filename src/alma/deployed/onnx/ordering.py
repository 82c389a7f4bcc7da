"""Find the nodes that a graph's outputs need, and an order in which they can run."""

from onnx import GraphProto, NodeProto

from alma.deployed.onnx.protos import described, read_by_bodies
from alma.deployed.onnx.tensors import Unsupported


def needed_in_order(graph: GraphProto) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes, in the file's order where that will do, and the values that are read.

    The standard asks for such an order, but ONNX Runtime runs files that do not keep it.
    """
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    values = {output.name for output in graph.output}
    sources: dict[int, set[int]] = {}
    left = [makers[name] for name in values if name in makers]
    while left:
        place = left.pop()
        if place not in sources:
            read = {*nodes[place].input, *read_by_bodies(nodes[place])} - {""}
            values |= read
            sources[place] = {makers[name] for name in read if name in makers}
            left += sources[place]
    waiting = sorted(sources)
    ordered: dict[int, NodeProto] = {}
    while waiting:
        for place in waiting:
            if sources[place] <= ordered.keys():
                ordered[place] = nodes[place]
        if not ordered.keys() & waiting:
            raise Unsupported(f"{described(nodes[waiting[0]])}, which depends on a cycle")
        waiting = [place for place in waiting if place not in ordered]
    return list(ordered.values()), values
