"""Airflow sensors. Import them from `tao_airflow`."""
