"""Which changes of an input are legal."""
