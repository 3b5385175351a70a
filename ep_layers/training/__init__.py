"""What a training loop needs around the layers: data parallelism, optimizers and statistics."""
