"""Airflow operators. Import them from `tao_airflow`."""
