"""Models from other libraries. A library is imported only to read one of its checkpoints."""

from alma.loading.adapters.objects import adapt
from alma.loading.adapters.pretrained import OPTIONS, load_pretrained
from alma.loading.adapters.single_files import read_vae

__all__ = ["OPTIONS", "adapt", "load_pretrained", "read_vae"]
