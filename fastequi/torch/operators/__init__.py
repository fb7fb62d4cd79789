"""The operators in `torch.ops.fastequi`, and their arguments."""
