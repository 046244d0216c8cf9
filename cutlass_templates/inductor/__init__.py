"""The torch.compile backend, and the only importer of `torch._inductor`."""
