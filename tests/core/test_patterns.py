from hypothesis import given
from hypothesis import strategies as st

from batchmove._core.patterns import Pattern, compile_rule, merge

patterns = st.lists(
    st.builds(
        Pattern,
        st.sampled_from(["dims", "pad"]),
        st.lists(st.sampled_from(["a", "b", "0", 0, "*", "**"]), max_size=4).map(tuple),
        st.integers(0, 2),
    ),
    max_size=6,
)
paths = st.lists(st.sampled_from(["a", "b", "c", "0", 0]), max_size=4)


def matches(steps, path):
    if not steps:
        return not path
    if steps[0] == "**":
        return any(matches(steps[1:], path[start:]) for start in range(len(path) + 1))
    return bool(path) and steps[0] in ("*", path[0], str(path[0])) and matches(steps[1:], path[1:])


def matching(given_patterns, path):
    """A pad pattern also covers all that is below its match."""
    return [p for p in given_patterns if matches((*p.steps, "**") if p.option == "pad" else p.steps, path)]


def follow(rule, path):
    for key in path:
        rule = rule and rule.step(key)
    return rule


@given(patterns, paths, patterns, paths)
def test_law_a_rule_has_the_matching_patterns_with_the_callers_before_a_handlers(callers, above, handlers, below):
    rule = follow(merge(follow(compile_rule(callers), above), compile_rule(handlers)), below)
    expected = matching(callers, above + below) + matching(handlers, below)
    assert list(rule.matched if rule else ()) == list(dict.fromkeys(expected))


def test_a_key_that_no_pattern_names_leaves_a_wildcards_rule_the_same_object():
    rule = compile_rule([Pattern("keep", ("**", "lengths"))])
    assert rule.step("other") is rule
