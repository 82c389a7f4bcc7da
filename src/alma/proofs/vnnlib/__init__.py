"""VNN-LIB, the format in which verifiers of neural networks exchange their questions."""
