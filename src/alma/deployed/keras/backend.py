"""Import Keras on its torch back end, and leave the environment and ~/.keras as they were."""

import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from alma.deployed.extras import framework
from alma.errors import AlmaError

_SET_WHILE_IMPORTING = ("KERAS_BACKEND", "KERAS_HOME", "TF_FORCE_GPU_ALLOW_GROWTH")


def keras_on_torch() -> ModuleType:
    keras = sys.modules.get("keras") or _imported()
    if int(keras.__version__.partition(".")[0]) < 3:
        raise AlmaError(
            f"Keras {keras.__version__} is installed, and it has no torch back end. Keras 3 reads "
            "the old files too. Run: pip install 'alma-audit[keras]'"
        )
    if (backend := keras.backend.backend()) != "torch":
        raise AlmaError(
            f"This process has imported Keras on its {backend} back end, and a gradient needs the "
            "torch one. Set KERAS_BACKEND=torch before Keras is imported, or give the file to the "
            "command line, which does that itself: alma audit FILE DATA"
        )
    return keras


def _imported() -> ModuleType:
    before = {name: os.environ.get(name) for name in _SET_WHILE_IMPORTING}
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            os.environ["KERAS_BACKEND"] = "torch"
            # Keras would write its settings there, and make torch the default for good.
            is_new = not (home / "keras.json").exists()
            if is_new:
                os.environ["KERAS_HOME"] = scratch
            keras = framework("keras", "keras")
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
    if is_new and (settings := sys.modules.get("keras.src.backend.config")):
        vars(settings)["_KERAS_DIR"] = str(home)  # where the user's own downloads belong
    return keras
