"""Conditions on sizes, and the search for sizes, against plain arithmetic."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from exportkit.shapes import conditions, search
from exportkit.shapes.constraints import ValidSizes

AXES = [(0, 0), (0, 1), (1, 0)]
NAMES = dict(zip(AXES, "abc", strict=True))
amounts = st.recursive(
    st.sampled_from(AXES).map(conditions.size) | st.integers(1, 40),
    lambda parts: st.tuples(st.sampled_from(["add", "mul", "floordiv", "mod", "min", "max"]), parts, parts),
    max_leaves=4,
)
guards = st.tuples(st.sampled_from(["eq", "ne", "lt", "le", "gt", "ge"]), amounts, amounts)
sizes = st.fixed_dictionaries(dict.fromkeys(AXES, st.integers(1, 50)))
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def in_python(guard, at):
    try:
        return eval(conditions.text(guard, NAMES.get), {NAMES[axis]: size for axis, size in at.items()})
    except ZeroDivisionError:
        return False


@seeded
@given(guards, sizes)
def test_every_form_of_a_condition_means_the_same(guard, at):
    forms = [guard, conditions.simplified(guard), conditions.from_json(json.dumps(guard))]
    assert [conditions.holds(form, at) for form in forms] == [in_python(guard, at)] * 3


@seeded
@given(guards, guards, sizes)
def test_sizes_that_break_a_guard_keep_the_others(guard, kept, start):
    for _, found in zip(range(5), search.breaking(guard, start, search.groups_of(AXES, []), [kept]), strict=False):
        assert not in_python(guard, found) and in_python(kept, found)


@seeded
@given(st.lists(guards, max_size=2), st.lists(st.lists(guards, max_size=2), min_size=1, max_size=2), sizes)
def test_bounds_hold_every_valid_size(common, choices, at):
    valid = ValidSizes(NAMES, common, choices)
    for axis, name in NAMES.items() if valid.allow(at) else ():
        low, high = valid.bounds(name)
        assert low <= at[axis] <= (high or 50)


def test_tied_sizes_follow():
    a, b, c = map(conditions.size, AXES)
    ties = [("eq", c, ("add", a, b))]
    found = search.adjusted(dict(zip(AXES, (2, 3, 5), strict=True)), (AXES[0],), 9, search.groups_of(AXES, ties), ties)
    assert list(found.values()) == [9, 3, 12]


def test_only_zero_and_one_make_a_zero_one_guard():
    size = conditions.size(AXES[0])
    assert conditions.is_zero_one_guard(("ne", size, 1)) and not conditions.is_zero_one_guard(("ne", size, 2))


def test_search_passes_sizes_where_a_guard_is_undefined():
    rows, columns = conditions.size((0, 0)), conditions.size((0, 1))
    guard = ("eq", ("mod", columns, ("floordiv", rows, 8)), 0)
    found = search.adjusted({(0, 0): 16, (0, 1): 4}, ((0, 0),), 3, [((0, 0),), ((0, 1),)], [guard])
    assert found[0, 0] == 3


def test_chain_of_conditions_has_no_nested_brackets():
    chain = conditions.all_of([("ge", conditions.size(axis), 2) for axis in AXES])
    assert conditions.text(chain, NAMES.get) == "(a >= 2) and (b >= 2) and (c >= 2)"
