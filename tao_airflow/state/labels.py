"""The labels and annotations by which our objects are recognised in a cluster."""

STORE = "tao-airflow/store"
JOB_ID = "tao-airflow/job-id"
ROLE = "tao-airflow/role"  # "job", or the kind of helper Job.
SUSPENDED_FOR_GANG = "tao-airflow/yielded-at"  # On a Job that we suspended to give its GPUs back.
GROWING_UNTIL = "tao-airflow/growing-until"  # On an elastic Job whose new pods are expected until then.
RANK = "batch.kubernetes.io/job-completion-index"
FIRST_ATTEMPT = "tao-airflow/first-attempt"
# On a Job that was stopped while the store could not be written: "<reason>: <message>".
STOPPED = "tao-airflow/stopped"
OUTCOME = "tao-airflow/outcome"  # Beside it: the whole outcome, as JSON.
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
KUEUE_PRIORITY = "kueue.x-k8s.io/priority-class"
