"""Each way to record a model, as a function from a model and an input to what runs it."""

import io

import pytest
import torch


def _onnx(dynamo):
    def export(model, x):
        onnxruntime = pytest.importorskip("onnxruntime")
        pytest.importorskip("onnxscript")
        if dynamo:
            proto = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
            file = io.BytesIO(proto.SerializeToString())
        else:
            axes = {"input_names": ["x"], "dynamic_axes": {"x": list(range(2, x.dim()))}}
            torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, **axes)
        session = onnxruntime.InferenceSession(file.getvalue())
        return lambda x: torch.from_numpy(
            session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
        )

    return export


EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "onnx": _onnx(dynamo=True),
    "traced onnx": _onnx(dynamo=False),
}
