"""A sweep's decisions, all pure: what to try next, which trial to stop, and when to end."""
