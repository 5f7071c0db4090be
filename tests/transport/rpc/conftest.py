from tests.transport.rpc.rig import rig, unstarted  # noqa: F401
