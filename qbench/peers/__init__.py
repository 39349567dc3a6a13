"""Other libraries' kernels behind one interface, an adapter each. All of them are optional."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports each benchmark to Microsoft
