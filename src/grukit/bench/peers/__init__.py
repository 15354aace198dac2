"""The contenders, ours among them. Each is a function from a `Case` to its `Ways`, and has a process to itself."""

PEERS = {
    "layer": "layers:ours",
    "layer's cell": "layers:our_cell",
    "runtime": "runtime:ours",
    "new process": "runtime:new_process",
    "torch": "layers:torch_layer",
    "torch's cell": "layers:torch_cell",
    "torch int8": "layers:torch_int8",
    "torch loop": "loops:torch_loop",
    "SpeechBrain": "layers:speechbrain",
    "JAX": "jax_scan:scan",
    "ONNX Runtime": "engines:onnx_runtime",
    "OpenVINO": "engines:openvino",
    "FMA peak": "peak:multiply_adds",
}
ROOFLINE = "FMA peak"  # a bound, so its fastest call counts and not its median
NEVER_PINNED = ("JAX", "OpenVINO")  # the one works in its pool alone, and the other places its own threads
