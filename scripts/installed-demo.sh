#!/usr/bin/env bash
# Install the wheel, and the last commit by its git URL, outside the checkout, and run the demo
# and the notebook.
# Usage: installed-demo.sh PYTHON, a Python that has the `build` package.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$1" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
"$1" -m venv env
env/bin/pip install --quiet -c "$checkout/constraints.txt" torch
for source in dist/*.whl "git+file://$checkout"; do
  env/bin/pip install --quiet -c "$checkout/constraints.txt" "$source"
  env/bin/alma demo --out demo
  test -s demo/report.html
  rm -r demo
  env/bin/pip uninstall --quiet --yes alma-audit
done
env/bin/pip install --quiet -c "$checkout/constraints.txt" dist/*.whl nbclient ipykernel
sed 's/steps=[0-9]*/steps=12/' "$checkout/examples/first_audit.ipynb" >example.ipynb
PATH="$PWD/env/bin:$PATH" env/bin/jupyter execute example.ipynb
