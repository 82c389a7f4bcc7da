"""Turn a saved layer's config into the keywords with which Keras 3 computes the same."""

import re
from typing import Any

from alma.deployed.keras.backend import keras_on_torch
from alma.deployed.keras.containers import Origin, version_of
from alma.deployed.keras.refusals import Unreadable

_OF_ANY_RANK = """Conv{}D Conv{}DTranspose ConvLSTM{}D SeparableConv{}D DepthwiseConv{}D Cropping{}D
    MaxPooling{}D AveragePooling{}D GlobalMaxPooling{}D GlobalAveragePooling{}D UpSampling{}D
    ZeroPadding{}D"""
KNOWN = frozenset(
    f"""Dense EinsumDense Activation ELU LeakyReLU PReLU ReLU Softmax ThresholdedReLU Identity
    BatchNormalization GroupNormalization LayerNormalization RMSNormalization UnitNormalization
    Normalization Rescaling Flatten Permute RepeatVector Reshape Masking
    Add Average Concatenate Dot Maximum Minimum Multiply Subtract
    RNN GRU GRUCell LSTM LSTMCell SimpleRNN SimpleRNNCell Bidirectional TimeDistributed
    Attention AdditiveAttention MultiHeadAttention
    {" ".join(_OF_ANY_RANK.replace("{}", rank) for rank in "123")}""".split()
)
"""The classes of `keras.layers` that a file may name. None of them imports or opens anything."""

ONLY_IN_TRAINING = re.compile(
    r"(Alpha|Gaussian|Spatial)?Dropout([123]D)?|GaussianNoise|ActivityRegularization"
    r"|Random(Brightness|Contrast|Flip|Rotation|Translation|Zoom)"
)
_WITHOUT_EFFECT = re.compile(
    r".*(initializer|regularizer|constraint)|(recurrent_)?dropout|seed|trainable|unit_forget_bias"
    r"|(batch_)?input_(shape|dim|length)|batch_shape|(query|key|value)_shape|implementation|fused"
    r"|renorm_.*|synchronized|lora_(rank|alpha)|autocast|use_cudnn"
)
"""On a pass in inference mode, once the weights are loaded."""
_MUST_BE_OFF = ("stateful", "time_major", "renorm", "quantization_config", "num_constants")
_RENAMED = {
    "LeakyReLU": {"alpha": "negative_slope"},
    "ThresholdedReLU": {"theta": "threshold"},
}


def settings(kind: str, config: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Values that are layers or activations are left as they were saved."""
    for key in _MUST_BE_OFF:
        if config.get(key):
            raise Unreadable(f"it has {key} set")
    renamed = _RENAMED.get(kind, {})
    kept = {
        renamed.get(key, key): value
        for key, value in config.items()
        if key not in _MUST_BE_OFF and not _WITHOUT_EFFECT.fullmatch(key)
    }
    if kind in ("GRU", "GRUCell"):
        kept.setdefault("reset_after", False)  # all that there was before Keras 2.1.5
    if re.fullmatch(r"Flatten|.*Pooling1D|.*Conv1D", kind):
        kept.setdefault("data_format", "channels_last")  # whatever the user's keras.json says
    if "Transpose" in kind or "Depthwise" in kind or "Separable" in kind:
        # Keras 2 wrote this for every convolution, and only the plain ones read it.
        kept.pop("groups", None)
    if kind == "BatchNormalization" and isinstance(kept.get("axis"), list):
        if len(kept["axis"]) > 1:
            raise Unreadable("it normalises along several axes")
        kept["axis"] = kept["axis"][0]
    if "Conv" in kind and origin.backend == "theano":
        raise Unreadable("it was saved on Theano, which flips its kernels")
    if kind == "Masking":
        _require_same_masking(origin)
    _require_same_resizing(kept.get("interpolation", "nearest"), origin)
    return kept


def precision(config: dict[str, Any]) -> str:
    """Return the name of a layer's type of numbers, which must be of floating point."""
    policy = config.get("dtype") or "float32"
    if isinstance(policy, dict):
        inner = policy["config"]
        policy = inner.get("mode") or inner.get("name") or policy["class_name"]
    if not re.fullmatch(r"(mixed_)?b?float(16|32|64)", policy):
        raise Unreadable(f"it computes in {policy}")
    return policy


def _require_same_masking(origin: Origin) -> None:
    """The versions differ in which layers pass a mask on, and in what masked steps give."""
    installed = keras_on_torch().__version__
    if not (2, 4) <= origin.version < (3, 0) and origin.version != version_of(installed):
        raise Unreadable(f"masks may mean otherwise in its Keras {origin} than in {installed}")


def _require_same_resizing(interpolation: str, origin: Origin) -> None:
    # TensorFlow 1 put a pixel at its corner, and 2 at its centre. The version does not tell which.
    is_centred = interpolation == "bilinear" and origin.version >= (2, 4)
    if interpolation != "nearest" and not is_centred:
        raise Unreadable(f"its {interpolation} resizing differs between back ends")
