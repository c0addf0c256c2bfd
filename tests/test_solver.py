import itertools
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_inlay as inlay
from tests.support import graphs


@st.composite
def problems(draw, most):
    count = draw(st.integers(1, most))
    supported, tensors = graphs.random_graph(
        draw(st.integers(0, 10**6)), count, reach=draw(st.sampled_from([2, 4, None]))
    )
    labels = draw(st.lists(st.integers(-2, count // 3), min_size=count, max_size=count))
    groups = [[n for n in range(count) if labels[n] == g] for g in sorted(set(labels)) if g >= 0]
    return supported, tensors, groups


def kept(groups, result):
    return [group for index, group in enumerate(groups) if index not in result.demoted]


@settings(max_examples=500)
@given(problems(most=30))
def test_groups_are_whole_and_partitions_run_in_order(problem):
    supported, tensors, groups = problem
    result = inlay.partition(*problem)
    placed = [node for nodes in result.partitions for node in nodes]
    grouped = {node for group in kept(groups, result) for node in group}
    assert sorted(placed) == [n for n, flag in enumerate(supported) if flag or n in grouped]
    for group in kept(groups, result):
        assert any(set(group) <= set(nodes) for nodes in result.partitions)
    chain = [(a[0], [b[0]], 0) for a, b in itertools.pairwise(result.partitions)]
    assert not graphs.has_cycle(tensors + chain, result.partitions)
    assert not graphs.has_cycle(tensors + [(a, [b], 0) for a, b in itertools.pairwise(placed)])


@settings(max_examples=500)
@given(problems(most=30))
def test_no_demoted_group_could_be_restored(problem):
    _, tensors, groups = problem
    result = inlay.partition(*problem)
    for index in result.demoted:
        assert graphs.has_cycle(tensors, [*kept(groups, result), groups[index]])


@settings(max_examples=300)
@given(problems(most=8))
def test_partition_count_equals_brute_force(problem):
    supported, tensors, groups = problem
    result = inlay.partition(*problem)
    expected = graphs.fewest_partitions(supported, tensors, kept(groups, result))
    assert len(result.partitions) == expected


def test_of_two_groups_that_only_together_form_a_cycle_one_is_demoted():
    tensors = [(0, [2], 1), (3, [1], 1)]
    assert not graphs.has_cycle(tensors, [[0, 1]])
    assert not graphs.has_cycle(tensors, [[2, 3]])
    assert inlay.partition([True] * 4, tensors, [[0, 1], [2, 3]]).demoted == [1]


def test_a_group_waits_whole_for_its_cpu_input():
    # 0 -> 1 (CPU) -> 3, and 2 -> 3, where 2 dequantises a weight and is ready at once.
    tensors = [(0, [1], 8), (1, [3], 8), (2, [3], 8)]
    result = inlay.partition([True, False, False, True], tensors, [[2, 3]])
    assert result.partitions == [[0], [2, 3]]


def test_depth_has_no_limit():
    count = 30_000
    tensors = [(node, [node + 1], 1) for node in range(count - 1)]
    result = inlay.partition([node % 3 != 2 for node in range(count)], tensors, [[0, count - 1]])
    assert (len(result.partitions), result.demoted) == (count // 3, [0])


def test_the_cut_falls_after_a_reduction():
    # 2 expands what 0 made and 3 needs it, so 2 should wait and the small tensor should cross.
    tensors = [(0, [1, 2], 10), (1, [3], 10), (2, [3], 1 << 40)]
    assert inlay.partition([True, False, True, True], tensors).partitions == [[0], [2, 3]]


@pytest.mark.parametrize("make", [graphs.random_graph, graphs.transformer_graph])
@pytest.mark.parametrize("count", [20, 200, 3000])
def test_never_more_bytes_or_partitions_than_earliest_staging(make, count):
    for seed in range(max(2, 2000 // count)):
        supported, tensors = make(seed, count, 0.1)
        ours = inlay.partition(supported, tensors).partitions
        plain = graphs.earliest_partitions(supported, tensors)
        assert len(ours) == len(plain)
        assert not graphs.has_cycle(tensors, ours)
        assert graphs.boundary_bytes(tensors, ours) <= graphs.boundary_bytes(tensors, plain)


def test_bytes_are_close_to_the_integer_programs_optimum():
    ratios = []
    for seed in range(40):
        supported, tensors = graphs.random_graph(seed, 24, reach=8)
        ours = inlay.partition(supported, tensors).partitions
        best = graphs.fewest_bytes(supported, tensors, len(ours))
        ratios.append(graphs.boundary_bytes(tensors, ours) / best)
    assert min(ratios) >= 1
    assert statistics.mean(ratios) <= 1.02


def test_numpy_arguments_and_empty_graphs_work():
    assert inlay.partition([], []).partitions == []
    tensors = [(np.int64(0), np.array([1]), np.int32(4))]
    assert inlay.partition(np.array([True, True]), tensors).partitions == [[0, 1]]


@pytest.mark.parametrize(
    ("tensors", "groups", "message"),
    [
        ([(0, [1], 1), (1, [0], 1)], [], "cycle"),
        ([(0, [2], 1)], [], "node 2"),
        ([(-1, [0], 1)], [], "node -1"),
        ([(0, [1], -1)], [], "negative"),
        ([], [[0], [0, 1]], "disjoint"),
        ([], [[5]], "node 5"),
    ],
)
def test_bad_arguments_are_named(tensors, groups, message):
    with pytest.raises(inlay.GraphError, match=message):
        inlay.partition([True, True], tensors, groups)
