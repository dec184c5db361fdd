"""The job's command as the wrapper runs it: with its pre- and post-commands, and what its shell does on SIGTERM."""

import posixpath
import re
import shlex

from tao_airflow.errors import InvalidInput
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import NOT_PLAIN_IN_SHELL
from tao_airflow.pod.launchers import has_mpi_peers, on_first_pod
from tao_airflow.training.tao.spec.prepare import substitute
from tao_airflow.transfers.instructions import CONFIG, WORK

_EXIT_TRAP = re.compile(r"\btrap\s+(?:'[^']*'|\"[^\"]*\"|\S+)(?: +\w+)*? +(?:EXIT|exit|0)\b")
_SHELL_SYNTAX = re.compile(r"[|;\n]|(?<![&>])&(?![&>])")
_SHELL_PROGRAM = re.compile(r"(?:^|[\s/])(?:ba|da)?sh\s|\.(?:ba)?sh\b|(?:^|&&)\s*\.?/(?!\S*python)")


def full_command(job: TaoJob, values: dict[str, str]) -> str | list[str]:
    if isinstance(job.command, str):
        main = _script(job.command, values)
    else:
        argv = [substitute(word, values) for word in job.command]
        if not job.pre_commands and not job.post_commands and not has_mpi_peers(job):
            return argv
        main = shlex.join(argv)
    if has_mpi_peers(job):
        main = on_first_pod(main)
    if not job.pre_commands and not job.post_commands:
        return main
    # One shell, so that what an earlier command exports reaches the later ones.
    before, after = (
        [f"{{ {_script(text, values)}\n}} || exit" for text in texts] for texts in (job.pre_commands, job.post_commands)
    )
    # Before `||`, a subshell would ignore `set -e`. It inherits no traps.
    start = 'trap "$TAO_RUN_ON_TERM" TERM; ! command -v tao_watch_script >/dev/null || tao_watch_script'
    lines = [*before, f"( {start}; {main}\n)", "tao_code=$?; [ $tao_code = 0 ] || exit $tao_code"]
    if after and values:  # They are no hang.
        lines.append(f"/bin/sh -c 'PATH=$PATH:/usr/bin:/bin; rm -f {WORK}/commanding'")
    if after and job.post_scope == "leader":
        lines.append('[ "$NODE_RANK" = 0 ] || exit 0')
    if after and values:  # The wrapper then finds the same, and fails the job.
        lines.append(f"[ ! -e {WORK}/crashed ] || exit 0")
        is_alive = '[ -e "/proc/${tao_file##*-}/cwd" ]'  # As a monitor in the background is.
        lines.append(f'for tao_file in {WORK}/hook/unended-*; do {is_alive} || [ ! -e "$tao_file" ] || exit 0; done')
        if find_tao_call(job.command):
            lines.append(f'[ -z "$(. {CONFIG}/part-action.sh && tao_why_not_done)" ] || exit 0')
    return "\n".join([*lines, *after])


def on_term(script: str) -> str:
    """The trap runs once the foreground program has ended. After a stop its code comes through, and no more starts.

    Any other SIGTERM is the job's own `kill 0`. On the way out that only ends helpers, and elsewhere it aborts.
    """
    aborts = re.search(r"\bkill\b", script) and not _EXIT_TRAP.search(script)
    return f"tao_code=$?; [ -e {WORK}/running ] || exit $tao_code" + ("; exit 143" if aborts else "")


def may_hide_a_crash(command: str | list[str]) -> bool:
    """Whether a shell script may come between a program's exit code and ours."""
    if isinstance(command, str):
        return bool(_SHELL_SYNTAX.search(command.strip()) or _SHELL_PROGRAM.search(command))
    return bool(_SHELL_PROGRAM.search(shlex.join(command))) and not posixpath.basename(command[0]).startswith("python")


def _script(text: str, values: dict[str, str]) -> str:
    results = values.get("results_dir", "")
    # Whether the placeholder stands inside quotes cannot be known, so no quoting of the path would be right.
    if NOT_PLAIN_IN_SHELL.search(results) and substitute(text, {"results_dir": results}) != text:
        raise InvalidInput(
            f"The command uses {{results_dir}}, but the shell would read part of {results!r} as syntax. "
            'Write "$TAO_RESULTS_ROOT" instead, or give the command as a list.'
        )
    return substitute(text, values)
