"""ONNX Runtime's Concat and Split on one thread, with inputs and outputs bound beforehand."""

import onnxruntime
from kernel_timer import Call, SpliceTimer
from onnx import TensorProto, helper
from splice_job import Job
from worker import answer_each

# Only the width matters to a copy, and both ops have kernels for these types.
TYPES = {1: TensorProto.UINT8, 2: TensorProto.FLOAT16, 4: TensorProto.FLOAT, 8: TensorProto.DOUBLE}


def methods(job: Job) -> dict[str, Call]:
    kind = TYPES.get(job.whole.width)
    if kind is None or {job.whole.layout, job.pieces[0].layout} != {"row_major"}:
        return {}
    whole, pieces = {"whole": job.whole}, {f"p{at}": piece for at, piece in enumerate(job.pieces)}
    if job.is_concat:
        inputs, outputs, constants = pieces, whole, []
        node = helper.make_node("Concat", list(pieces), ["whole"], axis=job.axis)
    else:
        inputs, outputs = whole, pieces
        constants = [helper.make_tensor("extents", TensorProto.INT64, [len(pieces)], job.extents)]
        node = helper.make_node("Split", ["whole", "extents"], list(pieces), axis=job.axis)
    declared = (
        [helper.make_tensor_value_info(name, kind, tensor.shape) for name, tensor in side.items()]
        for side in (inputs, outputs)
    )
    graph = helper.make_graph([node], "splice", *declared, initializer=constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in side.items():
            bind(name, "cpu", 0, kind, tensor.shape, tensor.data.ctypes.data)
    return {node.op_type: lambda: session.run_with_iobinding(binding)}


if __name__ == "__main__":
    answer_each(SpliceTimer(methods))
