#!/usr/bin/env bash
# Installs the last commit as users would, beside the oldest and newest Python and torch that it claims, and
# tests it from outside the checkout: versions.sh FOLDER NAME [PYTEST ARGS ...]. FOLDER keeps the environments.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
env=$(realpath -m "$1/$2")
case $2 in
  oldest)
    packages=(python=3.10 'pytorch=2.1.2=cpu*' 'numpy<2')
    pins=(cloudpickle==2.2.0 pathspec==0.12.0 tomli==1.1.0 optuna==4.0.0 pyarrow==15.0.2 'numpy<2')
    ;;
  newest-torch) packages=(python=3.13 'pytorch=2.14.1=cpu*' numpy) pins=(optuna pyarrow) ;;
  newest-python) packages=(python=3.14 'pytorch=2.10.0=cpu*' numpy) pins=(optuna pyarrow) ;;
  *) echo "NAME is oldest, newest-torch or newest-python" >&2 && exit 2 ;;
esac
[[ -x $env/bin/pip ]] || micromamba create --quiet --yes --prefix "$env" --channel conda-forge pip "${packages[@]}"

outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"
source=git+file://$checkout
if [[ $2 == oldest ]]; then
  "$env/bin/pip" wheel --quiet --no-deps "$source"
  source=$(echo ./*.whl)
fi
"$env/bin/pip" uninstall --quiet --yes torchgang 2>/dev/null
"$env/bin/pip" install --quiet --no-compile "$source" "${pins[@]}" pandas hypothesis psutil pytest pytest-timeout

cp -r "$checkout"/{tests,examples,docs,README.md,CHANGELOG.md,pyproject.toml} .
shift 2
(($#)) || set -- tests/test_installed.py tests/engines/test_engines.py::TestLocal tests/records/test_records.py
PATH=$env/bin:$PATH "$env/bin/pytest" -q -m 'not cluster and not slow or installed' "$@"
