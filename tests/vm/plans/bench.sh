# SPDX-License-Identifier: MIT
# shellcheck shell=sh

module-load
run lease bench_lease
