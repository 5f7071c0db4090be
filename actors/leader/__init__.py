"""The leader: recovery, supervisors, schedules and retention."""
