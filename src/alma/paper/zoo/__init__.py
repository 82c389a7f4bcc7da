"""Architectures, checkpoint readers and training. The models are plain `nn.Module`s."""
