import pytest

from recam.cluster.placement import Node, Placement, nodes_in_config, plan
from recam.core.errors import UsageError
from recam.core.options import Hardware

LAPTOP, HEAD, GPU_NODE = Node(2, 0), Node(0, 0), Node(16, 4)


@pytest.mark.parametrize(
    ("hardware", "live", "largest", "batch_size", "expected"),
    [
        (Hardware(), [LAPTOP], [], None, Placement(1, 2, False)),
        (Hardware(workers=2), [LAPTOP], [], None, Placement(2, 1, False)),
        (Hardware(workers=3), [HEAD, Node(8, 0), Node(8, 0)], [], None, Placement(3, 4, False)),
        (Hardware(), [LAPTOP, GPU_NODE], [], None, Placement(4, 4, True)),
        (Hardware(), [GPU_NODE], [], 2, Placement(1, 4, True)),
        (Hardware(), [GPU_NODE], [], 40, Placement(2, 4, True)),
        (Hardware(workers=4), [GPU_NODE], [], 4, Placement(4, 4, True)),
        (Hardware(), [LAPTOP] * 4, [], 5, Placement(2, 2, False)),
        (Hardware(), [Node(16, 1)], [], None, Placement(1, 16, True)),
        (Hardware(workers=1), [Node(16, 1), Node(8, 1)], [], None, Placement(1, 8, True)),
        (Hardware(), [Node(2, 2)], [], None, Placement(2, 1, True)),
        (Hardware(device="cpu"), [GPU_NODE], [], None, Placement(1, 16, False)),
        (Hardware(), [HEAD], [HEAD, GPU_NODE, GPU_NODE], None, Placement(8, 4, True)),
    ],
)
def test_workers_and_their_threads(hardware, live, largest, batch_size, expected):
    assert plan(hardware, live, largest, batch_size) == expected


@pytest.mark.parametrize(
    ("hardware", "largest", "message"),
    [
        (Hardware(workers=3), [LAPTOP], "at most 2"),
        (Hardware(device="gpu"), [LAPTOP], "no GPU"),
        (Hardware(workers=9), [HEAD, GPU_NODE, GPU_NODE], "need a GPU each, and this cluster can give at most 8"),
        (Hardware(), [HEAD], "no CPU"),
    ],
)
def test_what_the_cluster_can_never_give_is_refused(hardware, largest, message):
    with pytest.raises(UsageError, match=message):
        plan(hardware, largest[:1], largest, None)


def test_the_clusters_limit_caps_those_of_its_node_types():
    types = {
        "head": {"resources": {"CPU": 0}},
        "small": {"resources": {"CPU": 2}, "max_workers": 5},
        "large": {"resources": {"CPU": 16, "GPU": 4}, "max_workers": 2},
    }
    config = {"head_node_type": "head", "max_workers": 3, "available_node_types": types}
    assert nodes_in_config(config) == [HEAD, GPU_NODE, GPU_NODE, LAPTOP]
    assert nodes_in_config({"provider": {"type": "local"}}) == []
