"""Jobs from enqueue to outcome: backlogs, claims, leases and limits."""
