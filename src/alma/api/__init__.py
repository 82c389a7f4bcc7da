"""The public functions. They accept what users have, and hand the core what it needs."""
