"""What of a code folder is kept back, and what may change while it is packed."""

import shutil

import pytest

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.shipping import archive, folders, selection
from tests.unit.loading.test_code import KEY, shipped, write

VALUE = "aB3dE5gH7j" * 4
NAMES = [
    ".env-prod",
    ".env_local",
    ".s3cfg",
    "a/rclone.conf",
    "kaggle.json",
    "secrets.yaml",
    "a/credentials",
    "hf_token.txt",
]
NAMES += [".streamlit/secrets.toml", ".dvc/config.local", "application_default_credentials.json", "me_accessKeys.csv"]
CONTENTS = {
    "wide.txt": KEY.encode("utf-16"),
    "wider.txt": KEY.encode("utf-32-be"),
    "profile": f"[default]\naws_secret_access_key = {VALUE}\n",
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {VALUE}\n",
    "registry.json": f'{{"auths": {{"nvcr.io": {{"auth": "{VALUE}"}}}}}}',
    "logins": f"machine api.wandb.ai\n  login user\n  password {VALUE}\n",
}
HARMLESS = {
    **dict.fromkeys(["secrets.py", "credentials/__init__.py", "tokens.txt", "tokenizer.json", "pad_token.json"], ""),
    **dict.fromkeys([".env_example", "secrets.yaml.sample", "secrets.example.yaml", "env.py", "environment.yml"], ""),
    "config.yaml": "secret_key: ${oc.env:SECRET_KEY_OF_TEAM_1}\nclient_secret: ./conf/client_secret_1.json\n",
    "README.md": f"Write secret_key = {VALUE}",
    "s3.py": "secret_key = settings.s3_credentials.secret",
}


@pytest.mark.parametrize(("name", "content"), (dict.fromkeys(NAMES, "x") | CONTENTS).items())
def test_a_credential_file_is_left_out_with_a_warning_unless_it_is_named(tmp_path, name, content):
    root = write(tmp_path, {name: content} | HARMLESS)
    assert shipped(root) == sorted(HARMLESS)
    assert f"may hold credentials: {name!r}" in selection.select_files([root]).warnings[0]
    assert name in shipped(root, tmp_path / name)


def test_a_token_in_a_file_that_powershell_wrote_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"code/run\.ps1"):
        shipped(write(tmp_path, {"run.ps1": f"login hf_{VALUE}".encode("utf-16")}))


@pytest.mark.parametrize(("module", "step"), [(folders, "_entries"), (selection, "_fit"), (archive, "select_files")])
def test_what_goes_while_the_code_is_packed_is_skipped(tmp_path, monkeypatch, module, step):
    root, original = write(tmp_path, {"train.py": "", "a.swp": "", "build/x": ""}), getattr(module, step)

    def then_remove(*arguments):
        result = original(*arguments)
        (tmp_path / "a.swp").unlink(missing_ok=True)
        shutil.rmtree(tmp_path / "build", ignore_errors=True)
        return result

    monkeypatch.setattr(module, step, then_remove)
    assert shipped(root) == ["train.py"]


@pytest.mark.parametrize(("target", "is_lost"), [("a.pt", True), ("data", True), ("data/x", True), ("b.txt", False)])
def test_a_link_to_what_is_left_out_gets_a_warning(tmp_path, target, is_lost):
    root = write(tmp_path, {".gitignore": "*.pt\ndata/\n", "a.pt": "", "data/x": "", "b.txt": "", "src/a": ""})
    (tmp_path / "src/link").symlink_to(f"../{target}")
    warnings = [text.partition(", which")[0] for text in selection.select_files([root]).warnings]
    assert warnings == [f"The link 'src/link' leads to {target!r}"] * is_lost
