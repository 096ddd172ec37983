#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: torch-env.sh PREFIX VERSION DONOR_VERSION REQUIREMENT...
# Makes the environment PREFIX-VERSION, which holds that PyTorch release and takes every other
# package from the donor's. That saves some gigabytes of NVIDIA's libraries for each release.
set -euo pipefail

own=$1-$2 version=$2 donor=$1-$3

site_of() {
	"$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'
}

tools/dev/install-pips.sh "$donor" "torch==$3" "${@:4}"
[[ $own != "$donor" ]] || exit 0
PIP_NO_DEPS=1 tools/dev/install-pips.sh "$own" "torch==$version"
site_of "$donor" >"$(site_of "$own")/donor.pth"
# PyTorch's libraries look for NVIDIA's in the folder beside their own package.
ln -sfn "$(site_of "$donor")/nvidia" "$(site_of "$own")/nvidia"
