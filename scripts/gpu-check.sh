#!/usr/bin/env bash
# Run the tests and the benchmarks on a GPU, with the Python at hand. It installs nothing and needs
# no network. What needs a missing package is left out, and named.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${1:-python3}
export ALMA_DEVICE=${ALMA_DEVICE:-cuda} PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

"$python" - <<'PYTHON' || exit 2
import os, sys, torch
device = torch.device(os.environ["ALMA_DEVICE"])
if device.type == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. Name a Python whose torch does: PYTHON=...")
card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
print(f"{card}, torch {torch.__version__}, CUDA {torch.version.cuda}, Python {sys.version.split()[0]}")
PYTHON

failed=0
workers=$("$python" -c "import xdist; print('-n 4')" 2>/dev/null)
# shellcheck disable=SC2086
OMP_NUM_THREADS=1 "$python" -m pytest --skip-missing $workers ${TESTS:-} || failed=1
# shellcheck disable=SC2086
"$python" -m benchmarks ${BENCHMARKS:-} || failed=1
exit $failed
