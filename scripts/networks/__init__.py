"""Generates `tao_airflow/training/tao/networks/data/` from NVIDIA's wheels: `make networks`."""
