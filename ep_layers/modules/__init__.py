"""The layer and its parts. T tokens, H hidden size, I expert width, E experts, K routes a token,
R ranks, N rows that this rank's experts received."""
