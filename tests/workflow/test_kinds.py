"""A kind that is in the table must also be in the views and the file format."""

from typing import get_args

from callboard.workflow.definition.step_kind import Kind
from callboard.workflow.formats.parse import WireStep
from callboard.workflow.kinds import KINDS


def test_every_kind_is_complete():
    assert set(KINDS) == set(get_args(Kind))
    for kind in KINDS.values():
        assert all(hasattr(kind, part) for part in ("noun", "shapes", "start", "recover", "stop", "describe"))
        assert kind.wire_key is None or kind.wire_key in WireStep.model_fields
