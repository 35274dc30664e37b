"""Where a CUDA device differs from the meta device: kernel choices, autocast and hidden temporaries."""
