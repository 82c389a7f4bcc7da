"""The paper's four objectives and four distances."""
