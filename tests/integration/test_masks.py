"""Both masks: with dash the image has Python, and with busybox it has none."""

import base64
import html
import json
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import yaml

SECRET = "Zq9/pa+ss  wo\\rd'\"&é<Xk7"
LONG = "".join(f"{number:x}Zq9" for number in range(40))


def masked(pod, lines, **credentials):
    (pod.root / "data/lines").write_text("".join(f"{line}\n" for line in lines))
    assert pod.run("cat /data/lines", credentials=credentials) == 0
    assert pod.lines == pod.copy.splitlines()
    return pod.lines


def test_the_usual_spellings_are_masked_whole(pod):
    in_json = json.dumps(SECRET, ensure_ascii=False)[1:-1]
    spellings = [SECRET, " ".join(SECRET.split()), shlex.quote(SECRET)[1:-1], SECRET.replace("'", "'\\''")]
    spellings += [quote(SECRET), quote(SECRET, safe=""), quote_plus(SECRET)]
    spellings += [in_json, in_json.replace("/", "\\/"), html.escape(SECRET), base64.b64encode(SECRET.encode()).decode()]
    if (pod.root / "usr").exists():
        spellings += [repr(SECRET)[1:-1], ascii(SECRET)[1:-1], repr(SECRET.encode())[2:-1], json.dumps(SECRET)[1:-1]]
        spellings += [
            yaml.dump(SECRET).strip()[1:-1],
            json.dumps(SECRET)[1:-1].replace("&", "\\u0026").replace("<", "\\u003c"),
        ]
        spellings += [subprocess.check_output(["bash", "-c", 'printf %q "$0"', SECRET], env={}, text=True)[2:-1]]
    assert masked(pod, [f"a {each} b" for each in spellings], KEY=f" {SECRET} \r\n") == ["a *** b"] * len(spellings)


def test_base64_is_masked_in_a_login_and_in_lines_and_other_text_stays(pod):
    logins = [base64.b64encode(f"{user}:{LONG}".encode()).decode() for user in ("a", "ab", "abc")]
    wrapped, other = base64.encodebytes(f"{LONG}\n".encode()).decode().split(), "on b24= 100% \\n Zq9"
    *lines, last = masked(pod, [*logins, *wrapped, other], KEY=LONG, SHORT="on")
    assert [line for line in lines if len(line) > 16] == []
    assert last == other


def test_without_python_and_awk_the_value_itself_is_masked(pod):
    if not (pod.root / "usr").exists():
        (pod.root / "bin/awk").unlink()
    assert masked(pod, ["a first-line b second*line c"], KEY="first-line \r\n second*line") == ["a *** b *** c"]
