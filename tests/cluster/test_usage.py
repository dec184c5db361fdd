"""A real job's hours, at the price of the product that its node names."""

import pytest

from tao_airflow import TaoClient


def test_a_jobs_hours_and_cost_are_in_the_usage(tao, tmp_path, monkeypatch):
    (teams := tmp_path / "teams.yaml").write_text("prices: {NVIDIA-H100-80GB-HBM3: 3600, default: 1}")
    monkeypatch.setenv("AIRFLOW__TAO__TEAMS", str(teams))
    status = tao.run("sleep 2", team="vision")
    [row] = TaoClient().usage()
    assert (row["team"], row["gpu_hours"], row["cost"]) == ("vision", status["gpu_hours"], status["cost"])
    assert row["cost"] == pytest.approx(3600 * row["gpu_hours"], rel=0.01)
