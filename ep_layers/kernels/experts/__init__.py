"""The experts' grouped GEMMs: CUDA kernels for Hopper, and Triton kernels for GPUs without TMA.

N rows in E segments that end at `offsets`, H hidden size, I expert width. A row of
pre-activations has P values: I gates and then I ups, or only the ups.
"""
