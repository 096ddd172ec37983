#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: install-pips.sh VENV REQUIREMENT...
# Makes the virtual environment if need be, and installs what it has not been given before.
set -euo pipefail

venv=$1
shift
mkdir -p "$(dirname "$venv")"
# Checkouts share the environment.
exec 9>"$venv.lock"
flock 9

if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
	echo "Making a Python environment in $venv"
	rm -f "$venv/installed"
	"${PYTHON:-python3}" -m venv "$venv"
fi

missing=()
for requirement in "$@"; do
	grep -qxF -- "$requirement" "$venv/installed" 2>/dev/null || missing+=("$requirement")
done
((${#missing[@]})) || exit 0

echo "Installing Python packages in $venv: ${missing[*]}"
"$venv/bin/python" -m pip install -q --disable-pip-version-check "${missing[@]}"
printf '%s\n' "${missing[@]}" >>"$venv/installed"
