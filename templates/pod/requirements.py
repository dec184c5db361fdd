"""Runs the image's pip for the job's `requirements`. What the image already has in a fitting version stays.

requirements.py choose PINS   writes the exact version of each package that is to be added
requirements.py install PINS  installs exactly those
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from collections import deque
from pathlib import Path
from urllib.parse import quote, unquote

WORK, WANTED = Path("/tao/work"), Path("/tao/config/requirements.txt")
SCRATCH, PACKAGES = WORK / "pip", WORK / "packages"
BAD, UNREACHABLE, NO_PIP = 1, 69, 72
MAX_SECONDS = 4 * 3600  # No hang timeout runs meanwhile.
CONSTRAINT = "--only-if-needed "
LOGIN = re.compile(r"(?<=://)[^/\s]*@")
OUTAGE = re.compile(
    r"NewConnectionError|(?:Connect|Read)TimeoutError|NameResolutionError|ProtocolError|ProxyError|IncompleteRead"
    r"|too many 5\d\d|(?:HTTP error|returned error:) (?:5\d\d|429)|\b(?:5\d\d Server|429 Client) Error"
    r"|(?i:connection (?:reset|broken|refused|aborted)|timed out|could not resolve host|failed to connect"
    r"|incomplete-download|connection-(?:failed|timeout))"
)


def say(text):
    print("tao: pip: " + LOGIN.sub("", text), flush=True)


def fail(why, code=BAD):
    (WORK / "pip-error").write_text(LOGIN.sub("", " ".join(why.split())), "utf-8")
    sys.exit(code)


def pip_install(lines, *arguments):
    SCRATCH.mkdir(exist_ok=True)
    listing, log = SCRATCH / "requirements.txt", SCRATCH / "log"
    listing.write_text("\n".join(lines), "utf-8")
    log.write_text("")
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_PROGRESS_BAR": "off"}
    usual = {"PIP_CACHE_DIR": str(SCRATCH / "cache"), "TMPDIR": str(SCRATCH), "GIT_TERMINAL_PROMPT": "0", **quiet}
    # Nothing of the image is changed, which is all that its guards are against.
    allowed = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PIP_NO_INPUT": "1"}
    own = {name: value for name, value in os.environ.items() if name not in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")}
    command = [sys.executable, "-m", "pip", "install", *arguments, "-r", listing]
    pip = subprocess.Popen(
        list(map(str, command)),
        env={**usual, **own, **allowed, "PIP_LOG": str(log)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    said = deque(maxlen=500)
    for line in filter(str.strip, pip.stdout):
        said.append(re.sub(r" \(from -[rc] \S+ \(line \d+\)\)", "", line.rstrip()))
        if not line.startswith("Requirement already satisfied") or "(from -r" in line:
            say(said[-1])
    if pip.wait():
        skipped, built = read_log(log)
        built = built if any("did not run successfully" in line for line in said) else []
        for line in built:
            say(line)
        fail(*cause_of([line.strip() for line in said] or [f"pip exited {pip.returncode}"], skipped, built))


def read_log(log):
    """Only that says which indexes did not answer, and what the last build or clone printed."""
    skipped, latest, built = [], deque(maxlen=40), []
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in (each.partition(" ")[2].rstrip() for each in file):
            if "Could not fetch URL" in line:
                skipped.append(line.strip())
            if line.lstrip().startswith("Running command"):
                latest.clear()
            elif not built and re.search(r"ERROR: .*(?:exited with \d+|subprocess-exited-with-error)", line):
                built = list(latest)
            elif line:
                latest.append(line)
    return skipped, built


def cause_of(said, skipped, built):
    text = "\n".join([*said, *built])
    if re.search(r"No module named pip$|no such option: --(?:dry-run|report)", text, re.M):
        return f"{sys.executable} has no pip 22.2 or newer", NO_PIP
    missing = re.search(r"No matching distribution found for ([-\w.]+).*", text)
    if missing:
        own = [line for line in skipped if "404 Client" not in line and f"/{name_of(missing[1])}/" in line]
        others = [line for line in skipped if OUTAGE.search(line)] + [line for line in said if "(total=0," in line]
        why = next(iter(sorted(own, key=lambda line: not OUTAGE.search(line)) + others), "")
        return f"{missing[0]}. {shortened(why)}", UNREACHABLE if OUTAGE.search(why) else BAD
    first = next((at for at, line in enumerate(said) if line.lower().startswith(("error", "fatal"))), len(said) - 1)
    rest = [line for line in said[first:] if not line.startswith(("note:", "hint:", "WARNING", "INFO", "[notice]"))]
    raised = [line.strip() for line in built if re.match(r"\s*(?:[\w.]*(?:Error|Exception)|error|fatal): ", line)][-1:]
    outages = [line for line in (*raised, *rest) if OUTAGE.search(line)]
    if outages:
        return shortened(outages[-1]), UNREACHABLE
    return " ".join([*raised, *(line for line in rest if "did not run" in line)][:2] if raised else rest)[:550], BAD


def shortened(line):
    line = re.sub(r"<[\w.]+ object at \w+>[:,] |\w+ConnectionPool\(.*?\(Caused by | - skipping", "", line)
    return line[:400]


def name_of(line):
    return re.sub(r"[-_.]+", "-", re.match(r"[-\w.]*", line)[0]).lower()


def wanted():
    """pip would look for a relative --find-links beside the file first."""
    lines = WANTED.read_text("utf-8").splitlines()
    return [re.sub(r"^--find-links '?(?=[^/$'])(?!\w+:)", lambda found: f"{found[0]}{Path.cwd()}/", x) for x in lines]


def expanded(text):
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1]) or found[0], text)


def without_credentials(url):
    """The pins lie among the results. They name a variable in place of its value, and `install` adds the login."""
    names = {*re.findall(r"\$\{([A-Z0-9_]+)\}", WANTED.read_text("utf-8")), *os.environ.get("TAO_RUN_MASK", "").split()}
    values = {name: LOGIN.sub("", os.environ.get(name, "")) for name in names if re.fullmatch("[A-Z0-9_]+", name)}
    url = LOGIN.sub("", url)
    for name in sorted(values, key=lambda name: -len(values[name])):
        for spelling in (values[name], quote(values[name], safe="")) if len(values[name]) >= 4 else ():
            url = url.replace(spelling, "${" + name + "}")
    return url


def pin_of(item):
    name, source = item["metadata"]["name"], item["download_info"]
    if not item.get("is_direct"):
        return f"{name}=={item['metadata']['version']}"
    url, vcs = without_credentials(source["url"]), source.get("vcs_info")
    url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
    return f"{name} @ {url}" + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


def choose(pins):
    lines, limits, report = wanted(), SCRATCH / "constraints.txt", SCRATCH / "report.json"
    SCRATCH.mkdir(exist_ok=True)
    limits.write_text("\n".join(line[len(CONSTRAINT) :] for line in lines if line.startswith(CONSTRAINT)), "utf-8")
    asked = [line for line in lines if not line.startswith(CONSTRAINT)]
    pip_install(asked, "--dry-run", "--report", report, "--constraint", limits)
    chosen = sorted(map(pin_of, json.loads(report.read_text("utf-8"))["install"]))
    pins.parent.mkdir(parents=True, exist_ok=True)
    draft = pins.with_suffix(".tmp")
    draft.write_text("".join(f"{line}\n" for line in chosen), "utf-8")
    draft.replace(pins)


def as_asked(pin, lines):
    """With the login and the options, such as hashes, that the job gave for this package."""
    pin, options = expanded(pin), []
    address = re.search(r"://([^/]+)(/[^@#]*)?", pin)
    if address and not LOGIN.search(pin):
        text = expanded("\n".join(lines))
        logins = (re.search(rf"://([^/\s]*@){re.escape(place)}", text) for place in (address[0][3:], address[1]))
        pin = pin.replace("://", "://" + next((found[1] for found in logins if found), ""), 1)
    for line in lines:
        package, _, own = line.replace(CONSTRAINT, "").partition(" --")
        is_same_file = " @ " in pin and package.split("#")[0].endswith("/" + unquote(pin.rpartition("/")[2]))
        if own and (name_of(package) == name_of(pin) or is_same_file):
            options += shlex.split(f"--{own}")
    return " ".join([pin, *map(shlex.quote, options)])


def offer_as_user_site():
    """So that a command which sets PYTHONPATH anew keeps them. Packages that the image has there must not be hidden."""
    if site.ENABLE_USER_SITE and "PYTHONUSERBASE" not in os.environ and site.getusersitepackages() not in sys.path:
        folder = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(WORK / "user")}))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tao.pth").write_text(f"{PACKAGES}\n")


def install(pins):
    lines, chosen = wanted(), pins.read_text("utf-8").splitlines()
    options = [line for line in lines if line.startswith("-") and not line.startswith((CONSTRAINT, "--constraint "))]
    if chosen:
        pip_install([*options, *(as_asked(pin, lines) for pin in chosen)], "--no-deps", "--target", PACKAGES)
        offer_as_user_site()
    else:
        say("the image has them all")
    shutil.rmtree(SCRATCH, ignore_errors=True)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")
    signal.signal(signal.SIGALRM, lambda *_: fail(f"pip had not finished after {MAX_SECONDS // 3600} hours"))
    signal.alarm(MAX_SECONDS)
    try:
        {"choose": choose, "install": install}[sys.argv[1]](Path(sys.argv[2]))
        (WORK / "pins-digest").write_text(f"pins={hashlib.sha256(Path(sys.argv[2]).read_bytes()).hexdigest()}\n")
    except OSError as error:
        fail(str(error))
