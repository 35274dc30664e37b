"""The recorder: it runs PyTorch code on meta tensors, and logs each operator and the memory that it uses."""
