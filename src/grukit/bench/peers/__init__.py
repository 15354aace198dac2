"""The programs that are timed, grukit among them. Each maps a case to its `Candidates`, and has its own process."""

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
    "grukit.jax": "jax_scan:ours",
    "Keras on JAX": "keras_layers:theirs_on_jax",
    "Keras on torch": "keras_layers:theirs_on_torch",
    "grukit.keras on JAX": "keras_layers:ours_on_jax",
    "grukit.keras on torch": "keras_layers:ours_on_torch",
    "ONNX Runtime": "engines:onnx_runtime",
    "OpenVINO": "engines:openvino",
    "grukit on a model": "whole_models:ours",
    "ONNX Runtime on a model": "whole_models:onnx_runtime",
    "OpenVINO on a model": "whole_models:openvino",
    "tract on a model": "whole_models:tract",
    "FMA peak": "peak:multiply_adds",
}
ROOFLINE = "FMA peak"  # This is a bound, so its fastest call counts, and not its median.
# JAX computes only in its pool, and OpenVINO places its own threads.
NEVER_PINNED = ("JAX", "grukit.jax", "Keras on JAX", "grukit.keras on JAX", "OpenVINO")
