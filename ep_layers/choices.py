"""The values of a Dispatcher's named options. The command line reads them without PyTorch."""

MODES = ("normal", "low_latency")
TRANSPORTS = ("auto", "peer", "forwarding", "collective")
QUANTIZATIONS = ("fp8_block128", "fp8_block128_pow2")
PRECISIONS = ("fp8_block128",)  # of the experts
ACTIVATIONS = ("swiglu", "geglu", "clamped_swiglu", "squared_relu")  # as csrc/experts numbers them
