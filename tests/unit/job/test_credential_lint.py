import base64

import pytest

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import find_credentials, lint, scrub

X = "c4nary0Xq7Lm2Zp9Rt5Vw8Yb"
ENCODED = base64.b64encode(f"hf_{X}".encode()).decode()


@pytest.mark.parametrize(
    "text",
    [
        f"AZURE_STORAGE_ACCOUNT_KEY={X}",
        f"export RCLONE_AZUREBLOB_KEY={X}",
        f"connect 'AccountName=acme;AccountKey={X};EndpointSuffix=core.windows.net'",
        f"HF_TOKEN={X} python train.py",
        f'export DB_PASSWORD="a {X} b"; run',
        f"PGPASSWORD='${X}' psql",
        f"TOKEN_PROD={X}",
        f"AWS_ACCESS_KEY_ID={X}",
        f"NGC_KEY=${{NGC_KEY:-{X}}}",
        f'echo "${{API_KEY:={X}}}"',
        f"API_KEY=${{PREFIX}}{X}",
        f"dino train -e spec.yaml encryption_key={X}",
        f"tool --password {X}",
        f"tool --api-key={X}",
        f"tool --hf-token '{X}'",
        f"docker login registry.example -u '$oauthtoken' -p {X}",
        f"echo {X} | docker login --password-stdin",
        f"wandb login {X}{X}",
        f"curl -u me:{X} https://example.org",
        f'curl -H "Authorization: Bearer {X}" https://example.org',
        f"curl -H 'X-Api-Key: {X}' https://example.org",
        f"git clone https://me:{X}@example.org/a.git",
        f"wget 'https://example.org/a?X-Amz-Date=1&X-Amz-Signature={X}'",
        f'{{"user": "me", "apiKey": "{X}"}}',
        f'echo "{{\\"password\\": \\"{X}\\"}}"',
        f"db:\n  password: {X}\n",
        f"- name: HF_TOKEN\n  value: {X}\n",
        f"- name: A\n  value: b\n- value: {X}\n  name: HF_TOKEN\n",
        f'{{\n "name": "HF_TOKEN",\n "value": "{X}"\n}}',
        f"""python -c 'os.environ["HF_TOKEN"] = "{X}"'""",
        f"key: ${{oc.env:NGC_KEY,{X}}}",
        *(f"run {prefix}{X} now" for prefix in ("hf_", "nvapi-", "ghp_", "xoxb-", "sk-")),
        f"-----BEGIN OPENSSH PRIVATE KEY-----\n{X}\n",
        f"echo {ENCODED} | base64 -d",
    ],
)
def test_a_credential_in_text_is_found_and_scrubbed(text):
    assert find_credentials({"command": text}) == ["command"]
    clean = scrub(text)
    assert "<redacted>" in clean
    assert X not in clean
    assert ENCODED not in clean
    assert find_credentials(clean) == []


@pytest.mark.parametrize(
    "text",
    [
        "TOKENIZERS_PARALLELISM=false python train.py --max-tokens 512 --tokenizer bert --eos-token END",
        'HF_TOKEN=$TOKEN NGC_KEY="${KEY}" API_KEY=$$KEY PASSWORD=$(cat /run/a) TOKEN="$(cat /run/b)" run',
        "TOKEN=${TOKEN:?set it} API_KEY=${API_KEY:-} SECRET=${A:-$B}",
        'HF_TOKEN={{ var.value.hf }} run --token "{{ params.token }}"',
        'echo "$NGC_KEY" | docker login --password-stdin && docker run -p 8080:80 a && mkdir -p /x',
        'docker login -p "${NGC_KEY}" registry.example',
        'curl -H "Authorization: Bearer ${TOKEN}" -u "me:${PASSWORD}" https://me:${PASSWORD}@example.org:8443/a',
        "run --token-file /run/token --password --verbose TOKEN_PATH=/run/token",
        "GOOGLE_APPLICATION_CREDENTIALS=/var/run/key.json run",
        """python -c 'login(token=os.environ["HF_TOKEN"]); load(name, token=token)'""",
        'echo "no token: please log in"; [ "$TOKEN" = "" ]',
        "encryption_key: '${oc.env:KEY}'\nkey: nvidia_tlt\npad_token: <pad>\n",
        "dino export -e spec.yaml encryption_key=tlt_encode",
        "pip install scikit-learn sk-learn-contrib-extras-for-all && hf_hub_download task-" + "a" * 30,
        "Secret tao-creds-dino-train-1a2b3c: not found",
        "registry.example/a@sha256:" + "0123456789abcdef" * 4,
    ],
)
def test_text_without_a_credential_is_let_be(text):
    assert find_credentials([text, text.replace("$", "$$")]) == []  # The second is how a manifest has it.
    assert scrub(text) == text


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ({"env_vars": {"WANDB_API_KEY": X}}, "env_vars.WANDB_API_KEY"),
        ({"spec": {"encryption_key": X}}, "spec.encryption_key"),
        ({"spec": {"encryption_key": f"${{oc.env:KEY,{X}}}"}}, "spec.encryption_key"),
        ({"spec": {"db": [{"password": 12345678}]}}, "spec.db[0].password"),
        ({"command": ["tool", "--token", X]}, "command[2]"),
        ({"command": ["docker", "login", "-p", X]}, "command[3]"),
        ({"inputs": {"/in": f"s3://b/a?X-Amz-Signature={X}"}}, "inputs./in"),
        ({"secrets": {"ANY": X}}, "secrets.ANY"),
        ({"secrets": {"ANY": f"variable:hf_{X}"}}, "secrets.ANY"),
        ({"env": [{"value": X, "name": "HF_TOKEN"}]}, "env[0].value"),
        ({"kind": "Secret", "stringData": {"a": X}}, "stringData.a"),
        ({"env_vars": {f"hf_{X}": "1"}}, "env_vars.<redacted>"),
    ],
)
def test_a_credential_in_a_field_is_named_by_its_path_alone(value, path):
    assert find_credentials(value) == [path]
    with pytest.raises(InvalidInput, match="literal credential") as caught:
        lint(value)
    assert path in str(caught.value)
    assert X not in f"{caught.value} {scrub(value)}"


def test_fields_that_only_speak_of_credentials_pass():
    fields = {
        "image_pull_secret": "ngc-pull",
        "gpu_spec_key": "train.num_gpus",
        "secrets": {"HF_TOKEN": "variable:hf_token", "NGC_KEY": "connection:ngc.password", "A": "{{ params.ref }}"},
        "env_vars": {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN": "", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
        "inputs": {"/inputs/token": "s3://bucket/token"},
        "supporting_files": {"get_token.py": "cHJpbnQoMSk="},
        "spec": {
            "encryption_key": "nvidia_tao",
            "model": {"max_tokens": 512, "pad_token": "<pad>", "token_mixer": "attention", "use_cls_token": True},
            "wandb": {"api_key": "${oc.env:WANDB_API_KEY}", "password": None, "secret": "???"},
        },
        "pod_overlay": {
            "automountServiceAccountToken": False,
            "imagePullSecrets": [{"name": "ngc"}],
            "volumes": [{"name": "a", "secret": {"secretName": "mine"}}],
            "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}}],
        },
    }
    assert find_credentials(fields) == []
    assert scrub(fields) == fields


def test_scrubbing_keeps_the_text_around_and_the_original():
    fields = {"command": (f"HF_TOKEN={X} train --fast",)}
    assert scrub(fields) == {"command": ("HF_TOKEN=<redacted> train --fast",)}
    assert X in fields["command"][0]


@pytest.mark.parametrize("unit", ["a", " ", "$", "${", "${a:-", "{{", "://a:", "token=$(", "name: ", "sk-", "eyJ", '"'])
def test_long_repetitive_text_does_not_hide_a_credential(unit):
    assert X not in scrub(unit * (100_000 // len(unit)) + f"\nrun hf_{X}")


@pytest.mark.parametrize(
    "text",
    [
        "password = args.password",
        "password=args.password",
        "self.token=token",
        "api_key = cfg.wandb.key",
        "token = hf_token",
        'headers = {"token": token, "password": settings.PW}',
        "token: patch",
        "train --token cls",
    ],
)
def test_code_that_only_names_a_credential_is_none(text):
    assert find_credentials({"command": text, "spec": {"model": {"token": "patch"}}}) == []


@pytest.mark.parametrize("text", ["password = hunter2", "password = my.dog", "PASSWORD=password", "TOKEN=patch"])
def test_a_plain_word_is_still_a_credential(text):
    assert find_credentials(text)


def test_a_refusal_gives_the_line_and_the_way_to_allow_it():
    script = "import os\npassword = 'hunter2'\n"
    job = {"command": script, "supporting_files": {"a": base64.b64encode(script.encode()).decode()}}
    with pytest.raises(
        InvalidInput, match=r'command \(line 2\), supporting_files.a \(line 2\).*allow_literals: \["command"'
    ):
        lint(job)
    with pytest.raises(InvalidInput, match=r"is in command \(line 2\), where"):
        lint(job, ["supporting_files", "comman"])
