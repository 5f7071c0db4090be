"""What operations declare about themselves."""

import pytest
from callboard import Limits
from callboard.actors.contract.operation import Traits, writes
from callboard.actors.service.admin import LocalService
from callboard.transport.rpc.protocol import SERVICE, operations_of
from callboard.transport.rpc.validation import Checker
from callboard.workflow.state.outcome import Outcome


def test_a_name_does_not_decide_whether_an_operation_writes():
    class Service:
        @writes
        async def wait_and_delete(self): ...

    assert operations_of(Service)["wait_and_delete"].traits.writes


def test_an_operation_that_declares_nothing_is_refused():
    class Service:
        async def get_thing(self): ...

    with pytest.raises(TypeError, match=r"Service\.get_thing must declare"):
        operations_of(Service)


def test_a_wait_must_name_a_parameter():
    class Service:
        @Traits(writes=False, wait="timeout")
        async def wait_thing(self, seconds): ...

    with pytest.raises(TypeError, match="no parameter 'timeout'"):
        operations_of(Service)


def test_whatever_the_leader_runs_as_a_write_is_declared_as_one():
    def is_write(method):
        return method is not None and (
            method.__code__ is LocalService.submit.__code__ or is_write(getattr(method, "__wrapped__", None))
        )

    wrapped = [name for name in SERVICE if is_write(getattr(LocalService, name))]
    assert {"enqueue", "cancel_run"} <= set(wrapped)
    assert [name for name in wrapped if not SERVICE[name].traits.writes] == []


def test_an_outcome_that_is_refused_still_says_that_its_handler_runs():
    sent = Outcome("job", 1, "failed", retry_after=-1, handler="running")
    checked = Checker(Limits(), definition=None).outcome(sent)
    assert (checked.ending, checked.handler) == ("refused", "running")
