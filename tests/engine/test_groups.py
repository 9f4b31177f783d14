from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from recam.engine.capacity import Placement
from recam.engine.score_actor import Order
from recam.engine.score_pool import grouped


def orders(sizes):
    return [Order(SimpleNamespace(rows=rows), str(number), False) for number, rows in enumerate(sizes)]


def rows(groups):
    return [sum(order.part.rows for order in group) for group in groups]


def test_a_gpu_gets_many_small_slices_at_once_and_a_cpu_one():
    many = orders([32] * 640)
    assert rows(grouped(many, Placement(2, 8, True), ())) == [2048] * 10
    assert rows(grouped(many, Placement(2, 8, False), ())) == [32] * 640
    assert len(grouped(many[:64], Placement(8, 8, True), ())) >= 8


@given(
    st.lists(st.sampled_from([0, 5, 32, 512, 4096]), max_size=30), st.sets(st.integers(0, 30).map(str)), st.booleans()
)
def test_every_slice_is_in_one_group_and_alone_if_it_was_in_a_crash(sizes, crashed, use_gpu):
    groups = grouped(orders(sizes), Placement(1, 8, use_gpu), crashed)
    assert [order for group in groups for order in group] == orders(sizes)
    assert all(len(group) == 1 for group in groups if crashed & {order.destination for order in group})
    assert all(size <= 4096 for size in rows(groups))
