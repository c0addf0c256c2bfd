"""The solver's speed and the quality of its cut. Run: python -m benchmarks.solver [PART...]"""

import graphlib
import statistics
import time
from importlib.util import find_spec

import onnx_inlay as inlay
from benchmarks.figures import at_least, at_most, run_parts, show
from tests.support import graphs

SHAPES = {
    "transformer-like": lambda count: graphs.transformer_graph(0, count, 0.02),
    "random": lambda count: graphs.random_graph(0, count, 0.02),
    "random, local": lambda count: graphs.random_graph(0, count, 0.02, reach=50),
}


def seconds(function, *arguments, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def cycle_check(tensors):
    sorter = graphlib.TopologicalSorter()
    for producer, consumers, _ in tensors:
        for consumer in consumers:
            sorter.add(consumer, producer)
    sorter.prepare()


def scaling(_):
    for name, make in SHAPES.items():
        small = seconds(inlay.partition, *make(10_000))
        supported, tensors = make(100_000)
        large = seconds(inlay.partition, supported, tensors)
        show(f"{name}: seconds for 100,000 nodes", large)
        at_most(f"{name}: against a cycle check", large / seconds(cycle_check, tensors), 15)
        at_most(f"{name}: against 10,000 nodes", large / small, 13)


def against_torch(_):
    if not find_spec("torch"):
        print("torch.fx: not compared (pip install torch==2.13.0)")
        return
    import torch.fx
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    supported, tensors = SHAPES["transformer-like"](3_000)
    inputs = [[] for _ in supported]
    for producer, consumer in graphs.edges_of(tensors):
        inputs[consumer].append(producer)
    graph, nodes = torch.fx.Graph(), []
    for producers in inputs:
        nodes.append(graph.call_function(torch.add, tuple(nodes[p] for p in producers)))
    graph.output(nodes[-1])
    accepted = {node for node, flag in zip(nodes, supported, strict=True) if flag}
    partitioner = CapabilityBasedPartitioner(
        torch.fx.GraphModule(torch.nn.Module(), graph),
        create_op_support(lambda _, node: node in accepted),
        allows_single_node_partition=True,
    )
    start = time.perf_counter()
    theirs = partitioner.propose_partitions()
    elapsed = time.perf_counter() - start
    at_least(
        "times faster than torch.fx", elapsed / seconds(inlay.partition, supported, tensors), 200
    )
    at_most("partitions", len(inlay.partition(supported, tensors).partitions), len(theirs))


def cut_quality(_):
    to_optimum, to_earliest = [], []
    for seed in range(300):
        supported, tensors = graphs.random_graph(seed, 12 + seed % 30, reach=(4, 8, None)[seed % 3])
        partitions = inlay.partition(supported, tensors).partitions
        if len(partitions) > 1:
            ours = graphs.boundary_bytes(tensors, partitions)
            earliest = graphs.earliest_partitions(supported, tensors)
            to_optimum.append(ours / graphs.fewest_bytes(supported, tensors, len(partitions)))
            to_earliest.append(ours / graphs.boundary_bytes(tensors, earliest))
    show("graphs with a choice", len(to_optimum))
    at_most("bytes against the optimum, mean", statistics.mean(to_optimum), 1.02)
    show("bytes against the optimum, worst", max(to_optimum))
    show("bytes against earliest staging, mean", statistics.mean(to_earliest))
    at_most("bytes against earliest staging, worst", max(to_earliest), 1)


if __name__ == "__main__":
    run_parts(scaling, cut_quality, against_torch)
