"""The attention kernels behind the interfaces of Transformers, vLLM and torch.distributed."""
