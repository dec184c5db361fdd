import pytest

from tao_airflow.state.blame import Blame, Blames
from tao_airflow.state.fingerprints import fingerprint_of
from tao_airflow.state.queue import GateQueue, QueueEntry

ADDRESS = "https://kubernetes.default.svc"
OURS = fingerprint_of(ADDRESS, "our-ca", "tao", "uid-1")


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        pytest.param(fingerprint_of("https://outside", "other-mark", "tao", "uid-1"), True, id="another address"),
        pytest.param(fingerprint_of(ADDRESS, "our-ca", "speech", "uid-2"), True, id="another namespace"),
        pytest.param(fingerprint_of(ADDRESS, "", "tao", ""), True, id="nothing but the address"),
        pytest.param([ADDRESS, "uid-2"], True, id="an older release's"),
        pytest.param(fingerprint_of(ADDRESS, "their-ca", "speech", "uid-2"), False, id="another authority"),
        pytest.param(fingerprint_of(ADDRESS, "their-ca", "tao", ""), False, id="that, and no UID"),
        pytest.param(fingerprint_of(ADDRESS, "", "tao", "uid-2"), False, id="another namespace of that name"),
        pytest.param(fingerprint_of("https://elsewhere", "", "speech", ""), False, id="nothing in common"),
    ],
)
def test_only_one_cluster_shares_a_queue_and_blamed_nodes(other, is_same):
    queue = GateQueue(entries={"job": QueueEntry(job_id="job", cluster=other, demand="", since=0)})
    blames = Blames(blames=[Blame(cluster=other, node="gpu-1", job_id="job", reason="", message="", at=0, until=1)])
    assert (bool(queue.on_cluster(OURS)), bool(blames.avoided(OURS))) == (is_same, is_same)
