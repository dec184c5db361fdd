"""Our reading of ONNX files, against those that the onnx package writes."""

import pytest
from onnx import TensorProto, helper

from tao_airflow.reporting.mlflow.onnx_files import OnnxModel, OnnxReader, Tensor
from tests.support.promotion import scaling_model


def read(data, step=1 << 20):
    reader = OnnxReader(len(data))
    for at in range(0, len(data), step):
        reader.feed(data[at : at + step])
    return reader.model()


def external(location):
    tensor = TensorProto(name=location, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="offset", value="0")
    tensor.external_data.add(key="location", value=location)
    return tensor


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_the_signature_and_all_external_files_are_found_in_chunks_of_any_size(step):
    model = scaling_model(2)
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))  # As old exporters list it.
    model.graph.input.append(helper.make_tensor_value_info("größe", TensorProto.INT64, []))
    branch = helper.make_graph([], "branch", [], [], [external("inner.bin")])
    model.graph.node.append(helper.make_node("If", ["c"], ["z"], then_branch=branch))
    model.functions.add().node.append(helper.make_node("Constant", [], ["c"], value=external("constant.bin")))
    assert read(model.SerializeToString(), step) == OnnxModel(
        [Tensor("x", "float32", [-1, 3]), Tensor("größe", "int64", [])],
        [Tensor("y", "float32", [-1, 3])],
        ["constant.bin", "inner.bin"],
    )


def test_what_a_signature_cannot_say_is_left_out():
    model = scaling_model(2)
    model.graph.input.append(helper.make_tensor_value_info("any rank", TensorProto.FLOAT, None))
    model.graph.output.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, [1]))
    assert read(model.SerializeToString()) == OnnxModel(None, None, [])


def test_a_file_that_is_cut_anywhere_is_refused_and_another_format_is_told_apart():
    data = scaling_model(2).SerializeToString()
    for size in range(1, len(data)):
        with pytest.raises(ValueError, match="cut off"):
            read(data[:size])
    assert read(b'{"weights": []}') is None
