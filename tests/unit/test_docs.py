"""The manual's links lead somewhere, and its examples are files that the tests run, or load as they stand."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml
from airflow.sdk import DAG, Asset, task, task_group

import tao_airflow
from tao_airflow.engine.diagnosis.log_rules import built_in_rules, load_rules
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.sweeps import load_sweep_from
from tao_airflow.loading.teams import load_teams
from tao_airflow_sandbox import images

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEAST_JOB = {"image": "trainer:1", "command": "train", "results_root": "s3://bucket/results"}


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def dags(tmp_path):
    """With TAO's image in place of the stand-in, as a reader has it."""
    folder = Path(shutil.copytree(ROOT / "dags", tmp_path / "dags"))
    job = folder / "jobs/dino.yaml"
    job.write_text(job.read_text().replace(images.TRAINER, "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt"))
    return folder


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readmes_dag_is_the_training_dag():
    [shown] = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)
    assert shown in (ROOT / "dags/tao_train.py").read_text().replace(', tags=["tao"], doc_md=__doc__', "")


def test_the_readmes_figures_are_the_manuals():
    def figures(text):
        return {float(each.replace(",", "")) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", text)}

    measured = figures("".join((ROOT / f"docs/{name}.md").read_text() for name in ("performance", "capacity")))
    shown = figures(PAGES[0].read_text().partition("## Figures")[2].partition("## Manual")[0])
    assert shown - measured - {100} == set()  # The size of the chaos run.


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == version


def test_the_first_job_file_is_the_training_dags(dags):
    [shown] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/getting-started.md").read_text(), re.S)
    assert (dags / "jobs/dino.yaml").read_text().endswith(shown)


@pytest.mark.parametrize("text", examples("python"))
def test_a_python_example_parses_beside_the_example_dags(dags, text):
    names = {name: getattr(tao_airflow, name) for name in tao_airflow.__all__}
    names |= {"DAG": DAG, "Asset": Asset, "task_group": task_group}
    names |= {name: task(task_id=name)(lambda *_: []) for name in ("jobs", "deploy", "plan_trials", "pick_best")}
    if "with DAG" not in text:
        text = "with DAG('example'):\n" + re.sub(r"(?m)^", "    ", text)
    exec(compile(text, dags / "example.py", "exec"), names)


@pytest.mark.parametrize("text", [each for each in examples("yaml") if each.values[0].startswith("rules:")])
def test_an_example_of_failure_rules_loads(tmp_path, text):
    (tmp_path / "rules.yaml").write_text(text)
    assert load_rules(str(tmp_path / "rules.yaml"))[0].retriable


@pytest.mark.parametrize("text", [each for each in examples("yaml") if each.values[0].startswith("job:")])
def test_an_example_of_a_sweep_loads(dags, text):
    (dags / "sweep.yaml").write_text(text)
    assert load_sweep_from(dags / "sweep.yaml", {}).search.direction == "maximize"


@pytest.mark.parametrize("text", [each for each in examples("yaml") if each.values[0].startswith("teams:")])
def test_an_example_of_teams_loads(tmp_path, text):
    (file := tmp_path / "teams.yaml").write_text(text)
    assert load_teams(str(file))["vision"].share == 2


def test_every_rules_reason_is_in_the_table_of_reasons():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/troubleshooting.md").read_text()))
    assert {rule.reason for rule in built_in_rules()} - listed == set()


@pytest.mark.parametrize(
    "text",
    [each for each in examples("yaml") if not re.search("^rules:|^job:|^teams:", each.values[0])],
)
def test_a_yaml_example_is_a_job_or_part_of_one(dags, text):
    rest = {name: value for name, value in LEAST_JOB.items() if name not in yaml.safe_load(text)}
    path = "jobs/job.yaml" if "../" in text else "job.yaml"
    (dags / path).write_text(text + (yaml.safe_dump(rest) if rest else ""))
    assert load_job(path, base=dags, folders=[dags], defaults={}, overrides={}, environ={}).image
