"""A file computes what it did in the Keras that saved it. NumPy formulas say what that is."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import torch

import alma
from alma.deployed.keras.backend import keras_on_torch
from tests.deployed.keras_files import (
    dense_file,
    drawn,
    functional,
    layer,
    on,
    output_of,
    sequential,
    write_h5,
)

keras = keras_on_torch()
(ROWS,) = drawn((4, 3), seed=1)
(WINDOWS,) = drawn((4, 5, 3), seed=2)
LSTM = drawn((3, 8), (2, 8), (8,))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def old_hard_sigmoid(values):
    return np.clip(0.2 * values + 0.5, 0, 1)


def lstm(windows, weights, gate=sigmoid, state=None):
    """Return the outputs of all steps, and the last state."""
    kernel, recurrent, bias = weights
    hidden, cell = state or np.zeros((2, len(windows), len(recurrent)))
    outputs = []
    for row in windows.swapaxes(0, 1):
        enter, forget, new, leave = np.split(row @ kernel + hidden @ recurrent + bias, 4, axis=1)
        cell = gate(forget) * cell + gate(enter) * np.tanh(new)
        hidden = gate(leave) * np.tanh(cell)
        outputs.append(hidden)
    return np.stack(outputs, axis=1), (hidden, cell)


@pytest.mark.parametrize(("version", "slope"), [("2.0.8", 0.2), ("2.15.0", 0.2), ("3.3.0", 1 / 6)])
def test_hard_sigmoid_has_the_slope_of_the_keras_that_saved_it(tmp_path, version, slope):
    model = sequential([3], layer("Activation", "a", activation="hard_sigmoid"))
    path = write_h5(tmp_path / "m.h5", model, {}, version)
    assert_close(output_of(path, 2 * ROWS), np.clip(slope * 2 * ROWS + 0.5, 0, 1))


def test_an_old_lstm_keeps_its_gates_in_both_directions_and_drops_nothing(tmp_path):
    inner = layer(
        "LSTM", "l", units=2, recurrent_activation="hard_sigmoid", implementation=0, dropout=0.5
    )
    both = layer("Bidirectional", "both", layer=inner, merge_mode="concat")
    backward = drawn((3, 8), (2, 8), (8,), seed=3)
    model = sequential([5, 3], both, layer("Dropout", "d", rate=0.5))
    path = write_h5(tmp_path / "m.h5", model, {"both": LSTM + backward}, "2.0.0")
    ahead = lstm(WINDOWS, LSTM, old_hard_sigmoid)[0]
    back = lstm(WINDOWS[:, ::-1], backward, old_hard_sigmoid)[0]
    assert_close(output_of(path, WINDOWS), np.hstack([ahead[:, -1], back[:, -1]]))


def test_an_old_gru_resets_before_its_product(tmp_path):
    kernel, recurrent, bias = weights = drawn((3, 6), (2, 6), (6,))
    gru = layer("GRU", "g", units=2, recurrent_activation="sigmoid")
    path = write_h5(tmp_path / "m.h5", sequential([5, 3], gru), {"g": weights}, "2.0.8")
    hidden = np.zeros((4, 2))
    for row in WINDOWS.swapaxes(0, 1):
        given = row @ kernel + bias
        keep, reset = np.split(sigmoid(given[:, :4] + hidden @ recurrent[:, :4]), 2, axis=1)
        new = np.tanh(given[:, 4:] + (reset * hidden) @ recurrent[:, 4:])
        hidden = keep * hidden + (1 - keep) * new
    assert_close(output_of(path, WINDOWS), hidden)


def test_a_decoder_starts_from_the_states_that_are_listed_after_its_input(tmp_path):
    second = drawn((3, 8), (2, 8), (8,), seed=3)
    model = functional(
        [5, 3],
        layer("LSTM", "enc", on("x"), units=2, return_state=True),
        layer("LSTM", "dec", [["x", 0, 0, {}], ["enc", 0, 1, {}], ["enc", 0, 2, {}]], units=2),
    )
    path = write_h5(tmp_path / "m.h5", model, {"enc": LSTM, "dec": second})
    expected = lstm(WINDOWS, second, state=lstm(WINDOWS, LSTM)[1])[0][:, -1]
    assert_close(output_of(path, WINDOWS), expected)


def test_a_mask_of_keras_2_reaches_the_second_lstm(tmp_path):
    second = drawn((2, 8), (2, 8), (8,), seed=3)
    model = sequential(
        [5, 3],
        layer("Masking", "m", mask_value=0.0),
        layer("LSTM", "a", units=2, return_sequences=True),
        layer("LSTM", "b", units=2),
    )
    path = write_h5(tmp_path / "m.h5", model, {"a": LSTM, "b": second}, "2.8.0")
    padded = WINDOWS.copy()
    padded[:, 3:] = 0
    assert_close(output_of(path, padded), lstm(lstm(WINDOWS[:, :3], LSTM)[0], second)[0][:, -1])


def test_same_padding_puts_the_odd_value_last_and_is_left_out_of_a_mean(tmp_path):
    windows, kernel = drawn((2, 8, 3), (3, 3, 2))
    convolution = {"filters": 2, "kernel_size": [3], "strides": [2], "use_bias": False}
    model = sequential(
        [8, 3],
        layer("Conv1D", "c", padding="same", **convolution),
        layer("LeakyReLU", "l", alpha=0.1),
        layer("AveragePooling1D", "p", pool_size=[3], strides=[2], padding="same"),
    )
    path = write_h5(tmp_path / "m.h5", model, {"c": [kernel]})
    padded = np.pad(windows, [(0, 0), (0, 1), (0, 0)])
    sums = np.stack([np.tensordot(padded[:, t : t + 3], kernel) for t in (0, 2, 4, 6)], axis=1)
    bent = np.maximum(sums, 0.1 * sums)
    assert_close(output_of(path, windows), np.stack([bent[:, :3].mean(1), bent[:, 2:].mean(1)], 1))


@pytest.mark.parametrize("is_named", [True, False])
def test_a_nested_model_stores_its_frozen_weights_last(tmp_path, is_named):
    first, last, gamma, beta, mean = drawn((3, 3), (3, 3), (3,), (3,), (3,))
    variance = np.float32([0.5, 1, 2])
    dense = {"units": 3, "use_bias": False}
    inner = functional(
        [3],
        # With names to go by, the file need not say what was frozen.
        layer("Dense", "a", on("x"), trainable=is_named, **dense),
        layer("BatchNormalization", "n", on("a"), axis=[1], epsilon=0.01),
        layer("Dense", "b", on("n"), **dense),
        name="inner",
    )
    inner["inbound_nodes"] = [on("x")]
    names = ["n/gamma", "n/beta", "b/kernel", "a/kernel", "n/moving_mean", "n/moving_variance"]
    arrays = [gamma, beta, last, first, mean, variance]
    stored = dict(zip(names, arrays, strict=True)) if is_named else arrays
    model = functional([3], inner, output=["inner", 1, 0])
    path = write_h5(tmp_path / "m.h5", model, {"inner": stored})
    expected = ((ROWS @ first - mean) / np.sqrt(variance + 0.01) * gamma + beta) @ last
    assert_close(output_of(path, ROWS), expected)


def test_a_shared_layer_may_read_one_that_is_listed_after_it(tmp_path):
    (kernel,) = drawn((3, 3))
    model = functional(
        [3],
        layer("Dense", "twice", on("x"), on("t"), units=3, use_bias=False),
        layer("Activation", "t", on("twice"), activation="tanh"),
        output=["twice", 1, 0],
    )
    path = write_h5(tmp_path / "m.h5", model, {"twice": [kernel]})
    assert_close(output_of(path, ROWS), np.tanh(ROWS @ kernel) @ kernel)


def test_tensorflows_operations_keep_the_order_of_their_arguments(tmp_path):
    everything = {"start": None, "stop": None, "step": None}
    cut = {"class_name": "__tuple__", "items": [everything, everything | {"start": 1}]}
    model = functional(
        [3],
        layer("TensorFlowOpLayer", "a", on("x"), node_def={"op": "Sub"}, constants={"0": 2.0}),
        layer("TFOpLambda", "b", ["a", 0, 0, {"y": ["x", 0, 0]}], function="math.multiply"),
        layer(
            "TFOpLambda",
            "c",
            ["_CONSTANT_VALUE", -1, 1.0, {"y": ["b", 0, 0], "name": None}],
            function="math.subtract",
        ),
        layer(
            "SlicingOpLambda",
            "d",
            ["c", 0, 0, {"slice_spec": cut}],
            function="__operators__.getitem",
        ),
    )
    path = write_h5(tmp_path / "m.h5", model, {}, "2.4.0")
    assert_close(output_of(path, ROWS), (1 - (2 - ROWS) * ROWS)[:, 1:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_keras_3s_own_files_keep_a_dozen_layers_in_order(tmp_path, name):
    kernels = drawn(*[(3, 3)] * 12)
    values = start = keras.Input((3,))
    for _ in kernels:
        values = keras.layers.Dense(3, "tanh", use_bias=False)(values)
    model = keras.Model(start, keras.layers.Add()([1 - values / 4 + start, start]))
    model.set_weights(kernels)
    model.save(tmp_path / name)
    expected = ROWS
    for kernel in kernels:
        expected = np.tanh(expected @ kernel)
    assert_close(output_of(tmp_path / name, ROWS), 1 - expected / 4 + 2 * ROWS)


def test_an_archive_of_keras_2_13_may_skip_numbers_and_use_backslashes(tmp_path):
    first, second = drawn((3, 3), (3, 3))
    layers = [layer("Dense", name, units=3, use_bias=False) for name in "ab"]
    with h5py.File(tmp_path / "weights", "w") as file:
        file["_layer_checkpoint_dependencies\\dense/vars/0"] = first
        file["_layer_checkpoint_dependencies\\dense_2/vars/0"] = second
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(sequential([3], *layers)))
        archive.writestr("metadata.json", '{"keras_version": "2.13.1"}')
        archive.write(tmp_path / "weights", "model.weights.h5")
    assert_close(output_of(tmp_path / "m.keras", ROWS), ROWS @ first @ second)


def test_a_sequential_that_lost_its_input_layer_takes_what_its_kernel_reads(tmp_path):
    layers = [layer("LSTM", "l", units=2, return_sequences=True)]
    model = {"class_name": "Sequential", "config": {"name": "s", "layers": layers}}
    stored = dict(zip(["l/kernel:0", "l/recurrent_kernel:0", "l/bias:0"], LSTM, strict=True))
    path = write_h5(tmp_path / "m.h5", model, {"l": stored})
    assert_close(output_of(path, WINDOWS), lstm(WINDOWS, LSTM)[0])


def test_the_gradient_is_the_kernel_whatever_the_file_is_called(tmp_path):
    path, (kernel, _) = dense_file(tmp_path / "hdf5_inside.keras")
    rows = torch.from_numpy(ROWS).requires_grad_()
    alma.load(path)(rows)[:, 0].sum().backward()
    assert_close(rows.grad, np.tile(kernel[:, 0], (4, 1)))


def test_half_precision_is_run_in_float32_with_a_note(tmp_path):
    policy = {"class_name": "Policy", "config": {"name": "mixed_float16"}}
    path, (kernel, bias) = dense_file(tmp_path / "m.h5", dtype=policy)
    assert_close(output_of(path, ROWS), ROWS @ kernel + bias)
    assert any("mixed_float16" in note for note in alma.load(path).about.notes)
