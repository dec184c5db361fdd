"""Whether a task runs, once all its upstream tasks have ended."""

from collections import Counter
from collections.abc import Sequence


def state_without_running(rule: str, upstream: Sequence[str], setups: Sequence[str]) -> str | None:
    """None if it runs. `setups` has the states of those upstream tasks that are setups."""
    if rule == "all_done_setup_success":
        return None if "success" in setups or not setups else state_without_running("all_success", setups, ())
    count = Counter(upstream)
    succeeded, skipped, failed = count["success"], count["skipped"], count["failed"] + count["upstream_failed"]
    runs = {
        "all_success": succeeded == len(upstream),
        "all_failed": failed == len(upstream),
        "all_skipped": skipped == len(upstream),
        "all_done_min_one_success": succeeded and not skipped,
        "one_success": succeeded,
        "one_failed": failed,
        "one_done": succeeded or count["failed"],
        "none_failed": not failed,
        "none_skipped": not skipped,
        "none_failed_min_one_success": succeeded and not failed,
    }
    if not upstream or runs.get(rule, True):
        return None
    needs_success = "success" in rule or rule == "none_failed"
    return "upstream_failed" if failed and needs_success else "skipped"
