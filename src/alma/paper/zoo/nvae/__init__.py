"""NVAE (Vahdat and Kautz 2020). Submodules are named as in the published checkpoints."""
