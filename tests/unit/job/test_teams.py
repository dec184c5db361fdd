"""The teams file, whose jobs are whose, and the limits that are known before a job waits."""

import pytest

from tao_airflow.engine.planning import Plan
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.model import parse_job
from tao_airflow.job.requester import Requester
from tao_airflow.loading.teams import load_teams
from tao_airflow.settings import Settings
from tao_airflow.state.sites import ClusterRef

TEAMS = """
teams:
  vision:
    max_gpus: 8
    max_priority: 10
    max_run_timeout: 600
    idle_timeout: 300
    dags: [vision_*]
    users: [ada, 007]
  speech: {users: [ada, bo]}
  open:
  closed: {gpu_hours_per_month: 0, max_priority: -1}
"""


@pytest.fixture
def plan(tmp_path):
    def make(requester=("ada",), teams=TEAMS, **fields):
        (file := tmp_path / "teams.yaml").write_text(teams)
        job = parse_job({"image": "trainer:1", "command": "true", "results_root": "s3://bucket/runs", **fields})
        settings = Settings(teams=str(file), job_defaults={"priority_class": "usual"})
        return Plan(job, ClusterRef(), "tao").asked_by(Requester(*requester), settings)

    return make


@pytest.mark.parametrize(
    ("requester", "named", "team"),
    [
        (("ada",), None, "vision"),
        (("007",), None, "vision"),
        (("ada",), "speech", "speech"),
        (("bo", "vision_nightly"), None, "vision"),
        (("bo", "vision_nightly"), "speech", "speech"),
        (("bo", "other"), None, "speech"),
        (("eve",), None, "default"),
        (("eve",), "open", "open"),
    ],
)
def test_a_job_is_of_the_team_that_it_names_else_of_its_dags_else_of_its_users(plan, requester, named, team):
    attempt = plan(requester, team=named).first_attempt("key")
    assert (attempt.user, attempt.team) == (requester[0], team)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"requester": ("bo", "other"), "team": "vision"}, "Team vision does not list the DAG other or the user bo"),
        ({"team": "vison"}, "There is no team vison. Did you mean vision?"),
        ({"team": "default"}, "There is no team default"),
        ({"teams": "teams: {default: {users: [bo]}}"}, "No team lists the user ada"),
        ({"gpu_count": 5, "num_nodes": 2}, "team vision. It needs 10 GPUs, and max_gpus is 8"),
        ({"priority": 11}, "priority is 11, and the team's max_priority is 10"),
        ({"run_timeout": 601}, "run_timeout is 601, and the team's max_run_timeout is 600"),
        ({"idle_timeout": 301}, "idle_timeout is 301, and the team's idle_timeout is 300"),
        ({"priority_class": "urgent"}, "PriorityClass urgent would outrank"),
        ({"pod_overlay": {"spec": {"priorityClassName": "urgent"}}}, "PriorityClass urgent would outrank"),
        ({"pod_overlay": {"spec": {"activeDeadlineSeconds": 9000}}}, "sets a deadline"),
        (
            {"pod_overlay": {"spec": {"containers": [{"name": "x", "resources": {"limits": {"nvidia.com/gpu": 8}}}]}}},
            "It needs 9 GPUs",
        ),
        ({"grace_period": 601}, "grace period is 601, and the team's max_run_timeout is 600"),
        ({"pod_overlay": {"spec": {"terminationGracePeriodSeconds": 9000}}}, "grace period is 9000"),
        ({"team": "closed"}, "gpu_hours_per_month is 0"),
    ],
)
def test_what_is_over_a_limit_is_refused_with_the_team_the_limit_and_the_figure(plan, fields, message):
    with pytest.raises(Refused) as refusal:
        plan(**fields)
    assert message in str(refusal.value)


def test_a_job_gets_the_limits_that_it_does_not_undercut(plan):
    elastic = {"gpu_count": 8, "num_nodes": 4, "min_nodes": 1, "command": "torchrun a.py"}
    on_a_volume = {"volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data/runs"}
    job = plan(idle_timeout=60, priority_class="usual", **elastic, **on_a_volume).job
    assert (job.run_timeout, job.idle_timeout, job.priority) == (600, 60, None)
    assert plan(team="closed", gpu_count=0).job.priority == -1
    assert plan(teams="teams: {default: {max_run_timeout: 60}}").job.grace_period == 120


def test_without_teams_a_name_is_only_a_label(plan):
    assert (plan(teams="prices: {default: 1}").team, plan(teams="teams:", team="any").team) == ("default", "any")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("teams: {a: {shares: 2}}", "teams.a.shares is not a known key. Did you mean share?"),
        ("teams: {a: {share: 0}}", "teams.a.share must be a number"),
        ("teams: {a: {max_gpus: -1}}", "teams.a.max_gpus must be a whole number"),
        ("teams: {a: {max_gpus: 4, guaranteed_gpus: 8}}", "teams.a.guaranteed_gpus is 8, above its max_gpus of 4"),
        ("teams: [a]", "teams must be a mapping"),
        ("teams: {a: 0}", "teams.a must be a mapping"),
        ("vision: {share: 2}", "vision is not a known key"),
        ("prices: {default: .nan}", "prices.default must be a number"),
        ("teams:\n  a: {}\n  a: {}", "line 3"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, text, message):
    (file := tmp_path / "teams.yaml").write_text(text)
    with pytest.raises(InvalidInput) as refusal:
        load_teams(str(file))
    assert message in str(refusal.value)
    assert str(file) in str(refusal.value)
