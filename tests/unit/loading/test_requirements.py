import pytest
from airflow.sdk import DAG

from tao_airflow import TaoJobOperator
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.form import FormFields, read_form
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.loading.sweeps import load_sweep_from
from tao_airflow.operators.function import tao_task
from tao_airflow.testing import run_dag

JOB = {"image": "trainer:1", "command": "train", "results_root": "s3://bucket/results"}
FILE = """# For José's model
--extra-index-url=https://example.org/simple#part
-f wheels

accelerate   # the newest
peft[dev] >= 0.18, < 1 ; python_version >= "3.10"
six==1.16.0 \\
    --hash=sha256:aa \\
    --hash sha256:bb
    # via dateutil
-e .[train]
-e git+ssh://git@example.org/team/lib.git@v1#egg=lib
tool @ https://ada:${TOKEN}@example.org/tool.zip
"""
LINES = [
    *("--extra-index-url https://example.org/simple#part", "--find-links wheels", "accelerate"),
    'peft[dev] >= 0.18, < 1 ; python_version >= "3.10"',
    *("six==1.16.0 --hash=sha256:aa --hash=sha256:bb", ".[train]", "git+ssh://git@example.org/team/lib.git@v1#egg=lib"),
    "tool @ https://ada:${TOKEN}@example.org/tool.zip",
]


def loaded(folder, requirements, files=(), **fields):
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_job(JOB | {"requirements": requirements} | fields, base=folder, folders=[folder]).requirements


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    assert loaded(tmp_path, "r.txt", {"r.txt": FILE.replace("\n", end).encode(encoding)}, code=".") == LINES


@pytest.mark.parametrize("given", [FILE, LINES, [FILE], repr(LINES)])
def test_text_a_list_and_what_was_loaded_before_give_the_same(tmp_path, given):
    assert loaded(tmp_path, given, code=".") == LINES


def test_includes_start_at_the_file_that_names_them_and_may_form_a_circle(tmp_path):
    files = {"r/a.txt": "-r base\\b.txt\n-c limits.txt\npeft", "r/base/b.txt": "six\n-r../a.txt", "r/limits.txt": "a<2"}
    lines = loaded(tmp_path, ["-r r/a.txt", "-c https://example.org/c.txt"], files)
    assert lines == ["six", "--only-if-needed a<2", "peft", "--constraint https://example.org/c.txt"]
    assert loaded(tmp_path, lines) == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("six\nnumpy=1.26=py311", r"r.txt, line 2, 'numpy=1.26=py311'.*one package a line"),
        ("pip install six", "one package a line"),
        ("Package Version\n------- ---", "line 1.*one package a line"),
        ("--no-deps", "PIP_NO_DEPS=1"),
        ("six --upgrade", "--upgrade not recognized"),
        ("--pre six", "a line of its own"),
        ("-f 'open", "No closing quotation"),
        ("-r absent.txt", "Cannot read .*absent.txt"),
        ("-r ../other.txt", "outside the folders that DAGs may read"),
        ("-r https://example.org/r.txt", "may change between attempts"),
        (".\\wheels\\a.whl", "path on Windows"),
        (b"six\n" + "peft\r\n".encode("utf-16"), "line 2.*Save it as UTF-8"),
        ("-e .", "the job has no `code`"),
        ("a @ file:vendor/a", "the job has no `code`"),
        ("-f wheels\nsix", "the job has no `code`"),
        ("six\n" * 200_000, "over 384 KiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_cannot_work_says_why(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        loaded(tmp_path, "r.txt", {"r.txt": content})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("peft", "Packages go in a list"),
        (["numpy>=1.26", "<3"], r"requirements\[1\].*in quotes"),
        ([{"peft": "0.18"}], "must be a list of packages"),
        ("pyproject.toml", r'requirements: \["."\]'),
        ("environment.yml", "conda environment"),
    ],
)
def test_a_key_that_cannot_work_says_why(tmp_path, given, message):
    with pytest.raises(InvalidInput, match=message):
        loaded(tmp_path, given, {"pyproject.toml": "", "environment.yml": ""})


@pytest.mark.parametrize(
    "line",
    [
        "-i https://ada:a1b2c3d4e5f6a7b8c9@example.org",
        "git+https://a1b2c3d4e5f6a7b8c9@example.org/lib",
        "lib @ https://example.org/lib.zip?token=a1b2c3d4e5f6a7b8c9",
        "--wrong https://a1b2c3d4e5f6a7b8c9@example.org",
    ],
)
def test_a_credential_is_refused_while_the_dag_is_parsed_and_not_shown(tmp_path, line):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(InvalidInput, match=r"secrets|not recognized") as error:
        load_draft(JOB | {"requirements": "r.txt"}, base=tmp_path)
    assert "a1b2" not in str(error.value)


def test_a_packages_name_is_no_credential(tmp_path):
    names = ["python-secrets==24.1", "password>=0.2", "token @ https://team@example.org/t.zip", "api-key~=1.0"]
    assert loaded(tmp_path, names) == names


def test_a_path_starts_at_the_file_that_has_it_and_an_override_replaces_the_list(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/r.txt").write_text("six")
    (tmp_path / "r.txt").write_text("peft")
    (tmp_path / "jobs/job.yaml").write_text("requirements: r.txt")
    for overrides, expected in (({}, ["six"]), ({"requirements": "r.txt"}, ["peft"]), ({"requirements": []}, [])):
        assert load_job("jobs/job.yaml", base=tmp_path, defaults=JOB, overrides=overrides).requirements == expected
    space = "space: {env_vars: {LR: {choices: [1, 2]}}}"
    (tmp_path / "sweep.yaml").write_text(f"job: jobs/job.yaml\n{space}\nmetric: loss\ntrials: 2")
    assert load_sweep_from(tmp_path / "sweep.yaml", JOB).job.requirements == ["six"]


def test_operators_and_functions_take_it_also_from_a_template(tmp_path):
    (tmp_path / "r.txt").write_text("six")
    with DAG("packages", params={"name": "r"}) as dag:
        dag.fileloc = str(tmp_path / "dag.py")
        TaoJobOperator(task_id="file", job=JOB | {"requirements": "{{ params.name }}.txt"})

        @tao_task(image="trainer:1", results_root="s3://bucket/results", requirements=["-r r.txt", "{{ 'peft' }}"])
        def function():
            pass

        function()
    jobs = run_dag(dag).jobs
    assert (jobs["file"][0].requirements, jobs["function"][0].requirements) == (["six"], ["six", "peft"])


def test_whoever_triggers_a_dag_cannot_set_it():
    with pytest.raises(InvalidInput, match="requirements is not a known key"):
        read_form({"requirements": ["six"]}, FormFields(jobs=["train"]))
