from tests.remote.rig import rig, unstarted  # noqa: F401
