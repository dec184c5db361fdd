"""The command line's verbs in Python. Import `TaoClient` from `tao_airflow`."""
