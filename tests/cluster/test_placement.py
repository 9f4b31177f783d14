import pytest

from recam.cluster.placement import Node, Placement, nodes_in_config, plan
from recam.core.errors import UsageError
from recam.core.formats import ModelRef, ScoreSettings, SystemSpec
from recam.core.options import ExecutionOptions

LAPTOP, HEAD, GPU_NODE = Node(2, 0), Node(0, 0), Node(16, 4)


@pytest.mark.parametrize(
    ("execution", "live", "largest", "batch_size", "expected"),
    [
        (ExecutionOptions(), [LAPTOP], [], None, Placement(1, 2, False)),
        (ExecutionOptions(workers=2), [LAPTOP], [], None, Placement(2, 1, False)),
        (ExecutionOptions(workers=3), [HEAD, Node(8, 0), Node(8, 0)], [], None, Placement(3, 4, False)),
        (ExecutionOptions(), [LAPTOP, GPU_NODE], [], None, Placement(4, 4, True)),
        (ExecutionOptions(), [GPU_NODE], [], 2, Placement(1, 4, True)),
        (ExecutionOptions(), [GPU_NODE], [], 40, Placement(2, 4, True)),
        (ExecutionOptions(), [Node(8, 1)] * 8, [], 128, Placement(1, 8, True)),
        (ExecutionOptions(), [HEAD], [HEAD, GPU_NODE, GPU_NODE], 128, Placement(4, 4, True)),
        (ExecutionOptions(workers=4), [GPU_NODE], [], 4, Placement(4, 4, True)),
        (ExecutionOptions(), [LAPTOP] * 4, [], 5, Placement(2, 2, False)),
        (ExecutionOptions(), [Node(16, 1)], [], None, Placement(1, 16, True)),
        (ExecutionOptions(workers=1), [Node(16, 1), Node(8, 1)], [], None, Placement(1, 8, True)),
        (ExecutionOptions(), [Node(2, 2)], [], None, Placement(2, 1, True)),
        (ExecutionOptions(device="cpu"), [GPU_NODE], [], None, Placement(1, 16, False)),
        (ExecutionOptions(), [HEAD], [HEAD, GPU_NODE, GPU_NODE], None, Placement(8, 4, True)),
    ],
)
def test_workers_and_their_threads(execution, live, largest, batch_size, expected):
    assert plan(execution, live, largest, batch_size) == expected


@pytest.mark.parametrize(
    ("execution", "largest", "message"),
    [
        (ExecutionOptions(workers=3), [LAPTOP], "at most 2"),
        (ExecutionOptions(device="gpu"), [LAPTOP], "no GPU"),
        (
            ExecutionOptions(workers=9),
            [HEAD, GPU_NODE, GPU_NODE],
            "need a GPU each, and this cluster can give at most 8",
        ),
        (ExecutionOptions(), [HEAD], "no CPU"),
    ],
)
def test_what_the_cluster_can_never_give_is_refused(execution, largest, message):
    with pytest.raises(UsageError, match=message):
        plan(execution, largest[:1], largest, None)


def test_the_clusters_limit_caps_those_of_its_node_types():
    types = {
        "head": {"resources": {"CPU": 0}},
        "small": {"resources": {"CPU": 2}, "max_workers": 5},
        "large": {"resources": {"CPU": 16, "GPU": 4}, "max_workers": 2},
    }
    config = {"head_node_type": "head", "max_workers": 3, "available_node_types": types}
    assert nodes_in_config(config) == [HEAD, GPU_NODE, GPU_NODE, LAPTOP]
    assert nodes_in_config({"provider": {"type": "local"}}) == []


@pytest.mark.parametrize(
    ("placement", "slices", "summarizer", "cpus", "gpus"),
    [
        (Placement(2, 16, True), 100, None, 4, 0.25),
        (Placement(2, 3, True), 100, None, 1, 0.5),
        (Placement(2, 16, True), 3, None, 16, 1),
        (Placement(2, 16, True), 100, ModelRef(name="a", revision="b", on_hub=True), 16, 1),
        (Placement(2, 16, False), 100, None, 16, 0),
    ],
)
def test_with_fast_several_processes_feed_each_gpu(placement, slices, summarizer, cpus, gpus):
    systems = {"*": SystemSpec(name="mlm", stages=(), summarizer=summarizer)}
    shared = placement.for_fast(ScoreSettings(systems=systems, subtask=None, precision="auto"), slices)
    assert (shared.workers, shared.resources["num_cpus"], shared.resources["num_gpus"]) == (2, cpus, gpus)
    assert shared.all_processes * gpus == 2 * placement.use_gpu
