# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# The library's own suites, on the module's pages and on hugetlb's.

# Usage: run_on BACKEND NAME FILTER PROGRAM [ARGUMENT]
run_on() {
	run "$1-$2" env PINNED_CONF="backend:$1" TEST_FILTER="$3" "/build/tests/$4" ${5:+"$5"}
}

disk_mount
export TEST_SMALL=1 TEST_DIR=/disk

run huge-pages env TEST_FILTER=backends/a_large_block_gets /build/tests/pool/host/test_backends
run huge-pages env TEST_FILTER=prefault/a_file_that_is_mapped_askew /build/tests/pages/test_prefault
run huge-pages env TEST_FILTER=prefault/pages_that_the_program /build/tests/pages/test_prefault

module-load reserve=768M
run_on kmod contract host/ pool/test_contract
run_on kmod soak '' pool/soak 10
run_on kmod shared kmod/ io/test_shared
run_on kmod loader ranges/reads_cut io/test_ranges
run_on kmod loader paths/a_cold io/test_paths
run_on kmod loader paths/an_aligned io/test_paths
run unload rmmod pinned

echo 512 >/proc/sys/vm/nr_hugepages
[ "$KERNEL" = 6.1 ] || run_on hugetlb contract host/ pool/test_contract
run_on hugetlb soak '' pool/soak 5
run_on hugetlb shared hugetlb/ io/test_shared
