import weakref

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from imlvit_deploy.system.threads import ordered_map

BUDGET = 100


@given(st.lists(st.integers(0, 150), max_size=20), st.integers(1, 5))
def test_what_is_in_flight_keeps_to_the_budget_or_goes_alone(weights, workers):
    in_flight, seen = {}, []

    def work(index):
        in_flight[index] = weights[index]
        seen.append(list(in_flight.copy().values()))
        return index

    order = []
    for index in ordered_map(work, range(len(weights)), workers, weights.__getitem__, BUDGET):
        order.append(index)
        del in_flight[index]
    assert order == list(range(len(weights)))
    assert all(len(together) == 1 or sum(together) <= BUDGET for together in seen)
    assert all(len(together) <= workers + 1 for together in seen)


def test_a_heavy_items_result_is_let_go_before_the_next_is_asked_for():
    results, alive = [], []

    def items():
        for _ in range(3):
            alive.append(sum(result() is not None for result in results))
            yield BUDGET

    for result in ordered_map(np.zeros, items(), 4, int, BUDGET):
        results.append(weakref.ref(result))
        del result
    assert alive == [0, 0, 0]
