"""Lets mpirun on a job's first pod start processes on the others, in place of ssh. Runs on the image's own Python.

    mpi.py serve               on each other pod: runs what the first pod sends, until that has ended
    mpi.py await               on the first pod: returns once all others serve
    mpi.py shell HOST WORD...  what mpirun calls as its remote shell
    mpi.py end SECONDS         on the first pod: lets the others exit

A request is signed with the job's token and a number that the server chose, so no other pod can make or replay one.
"""

import contextlib
import hashlib
import hmac
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path("/tao/work/mpi")
MAX_LINE_BYTES, HANDSHAKE_SECONDS = 1 << 20, 30
SSH_OPTIONS_WITH_A_VALUE = frozenset("BbcDEeFIiJLlmOoPpQRSWw")


def read_setup():
    """From files, since mpirun gives its remote shell other variables than the pod has."""
    hosts = (FOLDER / "peers").read_text().split()
    return (FOLDER / "token").read_bytes(), int((FOLDER / "port").read_text()), hosts


TOKEN, PORT, PEERS = read_setup()


def sign(nonce, request):
    return hmac.new(TOKEN, nonce + request, hashlib.sha256).hexdigest().encode()


def call(host, request):
    """The exit code that the other pod answers with."""
    with socket.create_connection((host, PORT), HANDSHAKE_SECONDS) as connection, connection.makefile("rb") as reader:
        nonce, text = reader.readline(MAX_LINE_BYTES), json.dumps(dict(request, host=host)).encode()
        connection.sendall(sign(nonce, text) + b" " + text + b"\n")
        connection.settimeout(None)
        answer = reader.readline(MAX_LINE_BYTES)
    if not answer.strip().isdigit():
        raise ConnectionError("it closed the connection")
    return int(answer)


def is_answered(host, request, seconds):
    began, has_said = time.monotonic(), False
    while True:
        try:
            return call(host, request) == 0
        except OSError as error:
            waited = time.monotonic() - began
            if waited > seconds:
                print(f"tao: {host} did not answer on port {PORT} within {seconds:g} s: {error}", file=sys.stderr)
                return False
            if waited > 15 and not has_said:
                has_said = True
                print(f"tao: waiting for {host} to answer on port {PORT}: {error}", flush=True)
            time.sleep(0.2)


def read_request(connection):
    """None unless it is signed, and meant for this pod."""
    nonce = os.urandom(16).hex().encode() + b"\n"
    connection.settimeout(HANDSHAKE_SECONDS)
    connection.sendall(nonce)
    with connection.makefile("rb") as reader:
        signature, _, text = reader.readline(MAX_LINE_BYTES).rstrip(b"\n").partition(b" ")
    request = json.loads(text) if hmac.compare_digest(signature, sign(nonce, text)) else {}
    return request if request.get("host", "").partition(".")[0] == socket.gethostname().partition(".")[0] else None


def answer(connection, ended):
    with connection, contextlib.suppress(OSError):
        request = read_request(connection)
        if request is None:
            return
        code = subprocess.call(request["run"], shell=True, stdin=subprocess.DEVNULL) if "run" in request else 0
        try:
            connection.sendall(b"%d\n" % (code % 256))
        finally:
            if "end" in request:
                ended.set()


def serve():
    ended, listener = threading.Event(), socket.socket(socket.AF_INET6 if has_only_ipv6() else socket.AF_INET)
    listener.bind(("", PORT))
    listener.listen(128)

    def accept():
        while True:
            threading.Thread(target=answer, args=(listener.accept()[0], ended), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    # After a stop the wrapper has removed that file, and the ranks get time to save. One thread accepts.
    while not ended.wait(0.2) and (FOLDER.with_name("running").exists() or threading.active_count() > 2):
        pass


def has_only_ipv6():
    with contextlib.suppress(OSError):
        return all(each[0] == socket.AF_INET6 for each in socket.getaddrinfo(socket.gethostname(), None))
    return False


def shell(words):
    # The ranks get the stop, and mpirun would kill them all if its remote shell died of it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while words[0].startswith("-"):  # Meant for ssh, as from `--mca plm_rsh_args "-p 2222"`.
        words = words[2 if words[0][1:] in SSH_OPTIONS_WITH_A_VALUE else 1 :]
    host, *command = words
    own, job = socket.gethostname(), os.environ["TAO_JOB_ID"]
    # MPICH tells its proxies to call this pod by its short name, which only this pod can resolve.
    command = [f"{own}.{job}{word[len(own) :]}" if word.startswith(own + ":") else word for word in command]
    try:
        return call(host if "." in host else f"{host}.{job}", {"run": " ".join(command)})
    except OSError as error:
        sys.exit(f"tao: the connection to {host} was lost: {error}")


def main(verb, words):
    if verb == "serve":
        return serve()
    if verb == "shell":
        return shell(words)
    # A pod may still be running its pre_commands, which have no time limit.
    request, seconds = ({"end": True}, float(words[0])) if verb == "end" else ({}, float("inf"))
    with ThreadPoolExecutor(64) as threads:
        return int(not all(list(threads.map(lambda host: is_answered(host, request, seconds), PEERS))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
