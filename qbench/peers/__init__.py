"""Other libraries' kernels behind one interface, an adapter each. All of them are optional."""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports each benchmark to Microsoft
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or OpenVINO does to Intel
