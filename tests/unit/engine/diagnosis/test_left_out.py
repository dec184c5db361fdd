import pytest

from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.engine.diagnosis.left_out import with_left_out
from tao_airflow.state.left_out import Why, summarised
from tao_airflow.state.pod_facts import PodFacts
from tests.support.fake.world import simulate
from tests.support.snapshots import tao_job

IGNORED = ["src/pkg/api_pb2.py", "pkg/_C.cpython-311-x86_64-linux-gnu.so", "lib/", "lib/*.py", "wandb/", "data/"]
IGNORED += ["conf/model/big.yaml", "run.sh", *(f"labels/{number}.csv" for number in range(500))]
OTHERS = {".env": Why.PRIVATE, "old.py": Why.DELETED, "third_party/CLIP/": Why.SUBMODULE, "images": Why.OUTSIDE}
LEFT_OUT = summarised(dict.fromkeys(IGNORED, Why.IGNORED) | OTHERS)
NO_FILE = "FileNotFoundError: [Errno 2] No such file or directory: "


def outcome_of(line):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 1, in <module>'] * ("Error" in line)
    outcome = diagnose(tao_job(), [PodFacts("pod", 0, exit_code=1, lines=3)], "", Output({"pod": [*lines, line]}))
    return with_left_out(outcome, LEFT_OUT)


@pytest.mark.parametrize(
    ("line", "name", "fix"),
    [
        ("ModuleNotFoundError: No module named 'pkg.api_pb2'", "src/pkg/api_pb2.py", "git add --force"),
        ("ImportError: cannot import name '_C' from partially initialized module 'pkg'", IGNORED[1], "in `code`"),
        ("ImportError: cannot import name 'api_pb2' from 'pkg' (unknown location)", IGNORED[0], "in `code`"),
        ("ModuleNotFoundError: No module named 'lib'", "lib/", "in `code`"),
        ("ModuleNotFoundError: No module named 'lib.nets'", "lib/", "in `code`"),
        ("/usr/bin/python3: No module named old", "old.py", "git restore"),
        ("ModuleNotFoundError: No module named 'clip'", "third_party/CLIP/", "git submodule update"),
        (f"{NO_FILE}'./data/a b/train.json'", "data/", "`volumes`"),
        (f"{NO_FILE}'data'", "data/", "`volumes`"),
        (f"{NO_FILE}'/tao/work/code/src/../labels/7.csv'", "labels/*.csv", "`volumes`"),
        (f"{NO_FILE}'images/1.png'", "images", "link's place"),
        ("hydra.errors.MissingConfigException: In 'config': Could not find 'model/big'", IGNORED[6], "in `code`"),
        ("bash: line 1: ./run.sh: No such file or directory", "run.sh", "in `code`"),
        ("sh: can't open '.env': No such file or directory", ".env", "`secrets`"),
    ],
)
def test_a_failure_names_what_was_left_out_and_how_to_ship_it(line, name, fix):
    outcome = outcome_of(line)
    assert (outcome.reason, outcome.err_class) == ("NotShipped", "ERR_PROGRAM")
    assert (f"needs {name}," in outcome.message, line in outcome.message, fix in outcome.suggestion) == (True,) * 3


@pytest.mark.parametrize(
    ("line", "reason", "fix"),
    [
        ("ModuleNotFoundError: No module named 'wandb'", "MissingLibrary", "`requirements`"),
        ("ModuleNotFoundError: No module named 'bold'", "MissingLibrary", "`requirements`"),
        ("bash: accelerate: command not found", "CommandNotFound", "`requirements`"),
        (f"{NO_FILE}'/data/train.json'", "MissingFile", "`volumes`"),
        (f"{NO_FILE}'metadata/train.json'", "MissingFile", "`volumes`"),
        ("KeyError: 'data'", "Traceback", "exception"),
        ("ValueError: Column 'data' not found", "Traceback", "exception"),
    ],
)
def test_what_only_has_a_like_name_is_not_blamed(line, reason, fix):
    outcome = outcome_of(line)
    assert (outcome.reason, fix in outcome.suggestion) == (reason, True)


def test_sources_are_remembered_however_much_else_was_left_out():
    few = summarised(dict.fromkeys([*(f"{number}/" for number in range(5000)), "z/z/a\udcff.py"], Why.IGNORED))
    assert (len(few), next(iter(few))) == (100, "z/z/a?.py")


def test_the_job_remembers_what_it_was_shipped_without(tmp_path):
    for name, text in {".gitignore": "*_pb2.py", "api_pb2.py": ""}.items():
        (tmp_path / name).write_text(text)

    async def scenario(world):
        command = "echo ModuleNotFoundError: No module named 'api_pb2'; exit 1"
        assert (await world.watch(await world.submit(command, code=str(tmp_path)))).outcome.reason == "NotShipped"

    simulate(scenario)
