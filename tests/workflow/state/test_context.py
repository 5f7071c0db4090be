import sys

import pytest
from callboard.workflow.state.context import ContextView, RunContext


@pytest.mark.parametrize("name", ["a", "new"])
def test_a_view_is_unchanged_by_a_result_that_arrives_while_it_is_read(name):
    """A handler's thread reads while the loop writes. Here the write comes at each line in turn."""
    for moment in range(20):
        context, lines = RunContext({}, None), iter(range(1000))
        context.put("a", "1")
        context.put("b", "2")

        def interrupt(frame, event, arg, context=context, lines=lines, moment=moment):
            if next(lines) == moment:
                context.put(name, "3")
            return interrupt

        view, tracer = ContextView(context, 2), sys.gettrace()
        sys.settrace(interrupt)
        try:
            seen = view.results()
        finally:
            sys.settrace(tracer)
        assert seen == {"a": "1", "b": "2"}
