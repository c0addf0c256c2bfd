"""Integer graphs for the solver, and oracles that share no code with it."""

import graphlib
import itertools
import random


def random_graph(seed, count, unsupported=0.25, reach=None):
    """Nodes read one to three earlier nodes, and are numbered in no particular order."""
    rng = random.Random(seed)
    names = list(range(count))
    rng.shuffle(names)
    consumers = [[] for _ in names]
    for node in range(1, count):
        first = max(0, node - (reach or count))
        for producer in {rng.randrange(first, node) for _ in range(rng.choice((1, 1, 2, 3)))}:
            consumers[producer].append(names[node])
    supported = [rng.random() >= unsupported for _ in names]
    tensors = [
        (names[node], readers, 1 << rng.randrange(4, 20))
        for node, readers in enumerate(consumers)
        if readers
    ]
    return supported, tensors


def transformer_graph(seed, count, unsupported=0.02):
    """Layers of attention and feed-forward, with residuals and one mask that feeds them all."""
    rng = random.Random(seed)
    consumers, sizes = [[], []], [4096, 256]

    def node(size, *inputs):
        for producer in inputs:
            consumers[producer].append(len(sizes))
        consumers.append([])
        sizes.append(size)
        return len(sizes) - 1

    hidden, mask = 0, 1
    while len(sizes) < count:
        normal = node(4096, hidden, node(64, node(4096, hidden)))
        query, key, value = (node(4096, node(4096, node(4096, normal))) for _ in range(3))
        weights = node(8192, node(8192, node(8192, query, key), mask))
        hidden = node(4096, hidden, node(4096, node(4096, weights, value)))
        normal = node(4096, hidden, node(64, hidden))
        gated = node(16384, node(16384, node(16384, normal)), node(16384, normal))
        hidden = node(4096, hidden, node(4096, gated))
    supported = [rng.random() >= unsupported for _ in sizes]
    return supported, [(n, c, sizes[n]) for n, c in enumerate(consumers) if c]


def edges_of(tensors):
    return [(producer, consumer) for producer, consumers, _ in tensors for consumer in consumers]


def has_cycle(tensors, merged=()):
    """Is there a cycle once each list in `merged` is one vertex?"""
    vertex = {node: ("set", index) for index, nodes in enumerate(merged) for node in nodes}
    sorter = graphlib.TopologicalSorter()
    for producer, consumer in edges_of(tensors):
        tail, head = vertex.get(producer, producer), vertex.get(consumer, consumer)
        if tail != head:
            sorter.add(head, tail)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return True
    return False


def fewest_partitions(supported, tensors, groups):
    """Try every way to deal the accelerator's work into k partitions, for k = 0, 1, ..."""
    grouped = {node for group in groups for node in group}
    work = [*groups, *([n] for n, flag in enumerate(supported) if flag and n not in grouped)]
    for count in range(len(work) + 1):
        for deal in itertools.product(range(count), repeat=len(work)):
            partitions = [[] for _ in range(count)]
            for nodes, index in zip(work, deal, strict=True):
                partitions[index] += nodes
            if not has_cycle(tensors, partitions):
                return count
    raise AssertionError("the groups themselves form a cycle")


def boundary_bytes(tensors, partitions):
    """The sum of each partition's input and output bytes."""
    home = {node: index for index, nodes in enumerate(partitions) for node in nodes}
    total = 0
    for producer, consumers, size in tensors:
        elsewhere = {home.get(consumer) for consumer in consumers} - {home.get(producer)}
        total += size * (len(elsewhere - {None}) + bool(elsewhere and producer in home))
    return total


def earliest_partitions(supported, tensors):
    """Run all that the CPU can, then all that the accelerator can, and so on."""
    sorter = graphlib.TopologicalSorter(dict.fromkeys(range(len(supported)), ()))
    for producer, consumer in edges_of(tensors):
        sorter.add(consumer, producer)
    sorter.prepare()
    ready, partitions, device = {False: [], True: []}, [], False
    while sorter.is_active():
        ran = []
        while True:
            for node in sorter.get_ready():
                ready[supported[node]].append(node)
            if not ready[device]:
                break
            ran.append(ready[device].pop())
            sorter.done(ran[-1])
        if device and ran:
            partitions.append(ran)
        device = not device
    return partitions


def fewest_bytes(supported, tensors, count):
    """The optimum of `boundary_bytes` over all schedules with `count` partitions."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    columns, prices, rows = {}, {}, []

    def stages(node):
        return range(int(supported[node]), 2 * count + 1, 2)

    def at(node, stage, sign=1):
        return [(("at", node, stage), sign)] if stage in stages(node) else []

    for node in range(len(supported)):
        rows.append(([term for s in stages(node) for term in at(node, s)], 1, 1))
    for producer, consumer in edges_of(tensors):
        later = [term for s in stages(consumer) for term in at(consumer, s, s)]
        earlier = [term for s in stages(producer) for term in at(producer, s, -s)]
        rows.append((later + earlier, 0, float("inf")))
    for index, (producer, consumers, size) in enumerate(tensors):
        for stage, consumer in itertools.product(range(1, 2 * count, 2), consumers):
            for way, sign in (("in", 1), ("out", -1)):
                prices[way, index, stage] = size
                crossing = at(producer, stage, sign) + at(consumer, stage, -sign)
                rows.append(([((way, index, stage), 1), *crossing], 0, float("inf")))
    for terms, _, _ in rows:
        for name, _ in terms:
            columns.setdefault(name, len(columns))
    matrix = [[0] * len(columns) for _ in rows]
    for row, (terms, _, _) in zip(matrix, rows, strict=True):
        for name, factor in terms:
            row[columns[name]] += factor
    result = milp(
        [prices.get(name, 0) for name in columns],
        constraints=LinearConstraint(matrix, [r[1] for r in rows], [r[2] for r in rows]),
        integrality=[1] * len(columns),
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    return round(result.fun)
