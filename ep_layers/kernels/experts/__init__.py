"""The experts' Triton kernels for Hopper. Importing any module here but `tiles` imports Triton.

N rows in E segments that end at `offsets`, H hidden size, I expert width. A row of
pre-activations has G parts of I: gates and then ups, or only ups.
"""
