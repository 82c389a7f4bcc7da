"""DiffAE (Preechakul et al. 2022). Submodules are named as in the published checkpoints."""
