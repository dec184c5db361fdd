"""TaoPromoteOperator without an Airflow around it, and ONNX files for it."""

import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

from tao_airflow import TaoPromoteOperator


def task_context(began=None):
    """Of a task in a DAG run of its own. Whoever runs with it again is a retry."""
    pushed = {}
    ti = SimpleNamespace(id=uuid.uuid4(), dag_id="nightly", run_id=uuid.uuid4().hex, task_id="promote", map_index=-1)
    ti.try_number, ti.max_tries, ti.xcom_push, ti.pushed = 1, 2, pushed.__setitem__, pushed
    return {"ti": ti, "dag_run": SimpleNamespace(start_date=began or datetime.now(UTC), triggering_user_name=None)}


def promote(job_id, name, context=None, **arguments):
    arguments = {"metric": "acc", "deferrable": False} | arguments
    task = TaoPromoteOperator(task_id="promote", job_id=job_id, name=name, **arguments)
    return task.execute(context or task_context())


def scaling_model(factor):
    """y = factor * x, for rows of three."""
    import numpy
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 3]) for name in "xy")
    weights = numpy_helper.from_array(numpy.full(3, factor, numpy.float32), "w")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "scaling", [x], [y], [weights])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
