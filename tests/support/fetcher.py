"""Runs the pods' transfer scripts with the real rclone, and busybox's tools as in rclone's image."""

import shutil
import subprocess

from tao_airflow.job.model import parse_job
from tao_airflow.pod.templates import script
from tao_airflow.transfers.instructions import fetch_command, staging_command
from tao_airflow_sandbox import binaries

ODD = """it's "a" [*].$HOME \\ é😀 #?%20+.txt"""
SCRIPTS = (
    *("fetch.sh", "sources.sh", "hubs.sh", "rclone.sh", "restore.sh", "remove.sh", "part-mask.sh"),
    *("fingerprint.sh", "copies.sh", "edits.sh", "list-data.sh"),
    *("upload.sh", "upload-peers.sh", "upload-links.sh", "owner.sh", "checkpoints.sh", "checkpoints.awk"),
)


class Fetcher:
    def __init__(self, root):
        self.root = root
        for folder in ("config", "bin"):
            (root / folder).mkdir()
        for name in SCRIPTS:
            (root / "config" / name).write_text(script(name).replace("/tao/", f"{root}/"))
        subprocess.run([shutil.which("busybox"), "--install", "-s", root / "bin"], check=True)
        self.env = {"PATH": f"{binaries.prefix('rclone')}/bin:{root}/bin", "TAO_RUN_POD": "pod"}
        self.env["GCE_METADATA_HOST"] = "127.0.0.1:9"  # No test asks a real one.

    def sh(self, *words):
        words = [f"{self.root}/{word[5:]}" if word.startswith("/tao/") else word for word in words]
        done = subprocess.run(words, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.output = done.stdout
        return done.returncode

    def stage(self, address, results="/data/results"):
        return self.sh(*staging_command(self._job(address), results))

    def fetch(self, address, results="/data/results"):
        """The file's text, or that of each file in the folder."""
        assert self.sh(*fetch_command(self._job(address), results)) == 0, self.output
        path = self.root / "work/inputs/0"
        files = {str(each.relative_to(path)): each.read_text() for each in path.rglob("*") if each.is_file()}
        return files or path.read_text()

    def _job(self, address):
        fields = {"inputs": {"/in/a": address}, "optional_inputs": ["/in/a"], "results_root": "s3://b/results"}
        return parse_job({"image": "trainer:1", "command": "true", **fields})
