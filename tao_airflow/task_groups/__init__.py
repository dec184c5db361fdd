"""Task groups. Import them from `tao_airflow`."""
