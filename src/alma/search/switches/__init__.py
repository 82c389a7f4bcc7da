"""Find the switches in a model that a legal change can flip, and search beyond them.

A switch is a point where the model changes its behaviour, such as a comparison, a router's choice
or an inactive ReLU. The *far side* is the set of inputs that flip it. No gradient leads there.
"""
