"""The only code that reads and writes records, attempts and log archives.

The store's layout. Every later release must open these files:

    jobs/<id>.json                       the record, in NVIDIA's format
    runs/<id>/run.json                   the attempt; its `format_version` also covers the logs
    runs/<id>/progress.json, gpus.json   its status lines, metrics and pods' warnings; its GPU samples
    runs/<id>/stacks.json, returned      the stacks from before a timeout; what a function returned
    runs/<id>/trigger.json               tells the worker that its trigger has started
    runs/<id>/logs/<pod>.<container>[.copy]/   numbered segments, each a line of JSON and then text
    active/, active-sweeps/              a marker for each attempt that is not cleaned up, and each unfinished sweep
    sweeps/<id>.json                     a sweep with its trials
    code/                                each archive by its hash, and a marker for each job that uses it
    usage/                               the ledger: days/, teams.json for the gate, checked.json of jobs already read
    queue.json, leases/, nodes.json      the gate's queue; each watcher's jobs; the blamed nodes
    tracking/, untracked/                each job's MLflow run, and a marker for each whose end MLflow lacks
    aliases/, promoted.json              the last decision about each alias; the marks of promoted models
    notices/, deleting/                  the unsent and sent notices; a note for each job that is being deleted
    index/, recent/                      the page's ended jobs; the last jobs of each results folder and cached work
    tasks/<digest>.json                  under Airflow 3.2 only, which job belongs to a task
    store.json, places.json              the store's identity; where jobs have run
    janitor.json, nccl/                  the janitor's last run; the NCCL probes that passed
    path-probes.json, probes/            the path probes that mapped tasks share; preflight's tests of the store
    .drafts/, .*.lock                    in a folder, writes under way and their locks
"""
