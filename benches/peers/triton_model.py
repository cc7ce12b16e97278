"""The concat, or the ranking job if its settings name tables, for Triton's Python backend."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as backend
from ranking import Ranking


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.names = [tensor["name"] for tensor in config["input"]]
        tables = config["parameters"].get("tables")
        self.ranking = Ranking(Path(tables["string_value"])) if tables else None

    def answer(self, request: backend.InferenceRequest) -> backend.InferenceResponse:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        arrays = [inputs[name] for name in self.names]
        # The ranking model takes no batches, so its buffer is sent before it is used again.
        output = self.ranking.assemble(*arrays) if self.ranking else np.concatenate(arrays, axis=1)
        return backend.InferenceResponse([backend.Tensor("output", output)])

    def execute(self, requests: list[backend.InferenceRequest]) -> list[backend.InferenceResponse]:
        return [self.answer(request) for request in requests]
