"""Write the files of Keras 2 by hand, as its versions laid them out."""

import json

import h5py
import numpy as np
import torch

import alma


def layer(kind, name, *reads, **config):
    """A layer's entry. Each of `reads` is one call, in Keras 2's spelling."""
    return {
        "class_name": kind,
        "name": name,
        "config": {"name": name, **config},
        "inbound_nodes": list(reads),
    }


def on(*names, call=0, **keywords):
    return [[name, call, 0, keywords] for name in names]


def sequential(shape, *layers):
    """As before Keras 2.2.3, with a bare list of layers."""
    layers[0]["config"]["batch_input_shape"] = [None, *shape]
    return {"class_name": "Sequential", "config": list(layers)}


def functional(shape, *layers, name="model", output=None):
    start = layer("InputLayer", "x", batch_input_shape=[None, *shape], dtype="float32")
    config = {
        "name": name,
        "layers": [start, *layers],
        "input_layers": [["x", 0, 0]],
        "output_layers": [output or [layers[-1]["name"], 0, 0]],
    }
    return {"class_name": "Model", "name": name, "config": config}


def write_h5(path, config, weights, version="2.2.4", backend="tensorflow"):
    """`weights` has a list of arrays for each layer, or a mapping from their stored names."""
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = np.bytes_(json.dumps(config))
        file.attrs["keras_version"], file.attrs["backend"] = np.bytes_(version), np.bytes_(backend)
        groups = file.create_group("model_weights")
        for name, arrays in weights.items():
            if isinstance(arrays, list):
                arrays = {f"{name}/param_{n}:0": array for n, array in enumerate(arrays)}
            group = groups.create_group(name)
            group.attrs["weight_names"] = [np.bytes_(key) for key in arrays]
            for key, array in arrays.items():
                group[key] = array
    return path


def drawn(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype("float32") for shape in shapes]


def dense_file(path, **config):
    """One Dense layer of three values, and its kernel and bias."""
    weights = drawn((3, 3), (3,))
    model = sequential([3], layer("Dense", "only", **{"units": 3} | config))
    return write_h5(path, model, {"only": weights}), weights


def output_of(path, inputs):
    with torch.no_grad():
        return alma.load(path).module(torch.from_numpy(inputs)).numpy()
