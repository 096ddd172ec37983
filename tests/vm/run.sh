#!/bin/bash
# SPDX-License-Identifier: MIT
# Usage: run.sh PLAN@KERNEL...
# Runs each plan of plans/ in an emulated guest with two NUMA nodes and no network, and ends
# with "kmod: N passed, N failed, N skipped". ONLY=text keeps the suites whose name has it.
set -uo pipefail

work=$BUILD/vm
results=$work/results

# The emulator runs x86's string instructions one element at a time, and AVX slowly. Without
# them (112 is the kernel's number for "rep_good"), clearing and copying pages is several times
# as fast, and that is most of what the guests do.
CPU=max,la57=off,erms=off,fsrm=off,avx=off,avx2=off
KERNEL_OPTIONS=(console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off no_timer_check
	cryptomgr.notests clearcpuid=112)

guest_pack() {
	local plan=$1 kernel=$2 dir=$3

	# Guests share their builds of the modules.
	flock "$work/lock" tests/vm/image.sh "$kernel" "$dir/root" || return
	{
		printf "KERNEL='%s' ONLY='%s'\n" "$kernel" "${ONLY-}"
		cat "tests/vm/plans/$plan.sh"
	} >"$dir/root/plan"
	(cd "$dir/root" && find . | cpio --quiet -o -H newc -R 0:0) >"$dir/initrd" &&
		truncate -s 4G "$dir/disk" && mke2fs -q -t ext4 -O ^has_journal "$dir/disk"
}

# Prints what the tests print.
guest_boot() {
	local plan=$1 kernel=$2 dir=$3 node_mib=1536

	# The module's tests fill the memory, which takes time; the benchmark needs 2 GiB on a node.
	case $plan in
	module) node_mib=768 ;;
	bench) node_mib=3072 ;;
	esac
	timeout --foreground 2400 qemu-system-x86_64 -nodefaults -display none -no-reboot \
		-accel tcg -cpu "$CPU" -nic none -smp 4,sockets=2,cores=2 -m $((2 * node_mib)) \
		-object "memory-backend-ram,id=m0,size=${node_mib}M" -numa node,memdev=m0,cpus=0-1 \
		-object "memory-backend-ram,id=m1,size=${node_mib}M" -numa node,memdev=m1,cpus=2-3 \
		-drive "file=$dir/disk,format=raw,if=virtio,cache=unsafe" \
		-kernel "$(tests/vm/kernels.sh "$kernel")/vmlinuz" -initrd "$dir/initrd" \
		-append "${KERNEL_OPTIONS[*]}" \
		-serial "file:$dir/kernel.log" -serial stdio </dev/null
}

# The console has warnings and worse. Once the tests start, only those in the list may appear:
# refusals that the tests ask for, and complaints about the emulator's clock.
kernel_log_check() {
	local guest=$1 log=$2 found

	found=$(
		sed '/@@ /,$d' "$log" | grep -E 'WARNING:|BUG:'
		sed -n '/@@ /,$p' "$log" | grep -vEf tests/vm/kernel-log.allow
	)
	if [[ -z $found ]]; then
		echo "ok   $guest: no kernel warning"
	else
		echo "FAIL $guest: kernel warning, see $log"
		head -n 60 <<<"$found" | sed 's/^/       /'
	fi
}

guest_run() {
	local guest=$1 plan=${1%@*} kernel=${1#*@} dir=$work/$1 start=$SECONDS

	rm -rf "$dir"
	mkdir -p "$dir"
	if ! guest_pack "$plan" "$kernel" "$dir"; then
		echo "FAIL $guest: could not be built"
		return
	fi
	guest_boot "$plan" "$kernel" "$dir" | tee "$dir/tests.log" |
		awk -v guest="$guest" -f tests/vm/report.awk
	kernel_log_check "$guest" "$dir/kernel.log"
	rm -rf "$dir"/{root,initrd,disk}
	echo "     $guest took $((SECONDS - start)) s"
}

# Two at a time, as a guest mostly keeps one core busy.
guests_run() {
	local guest running=0

	for guest; do
		((running++ < 2)) || wait -n
		if [[ $guest == *@* ]]; then
			guest_run "$guest" &
		else
			"tests/vm/$guest.sh" "$work/$guest" &
		fi
	done
	wait
}

export PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$work"
guests_run "$@" | tee "$results"

grep '^FAIL' "$results"
failed=$(grep -c '^FAIL' "$results")
echo "kmod: $(grep -c '^ok' "$results") passed, $failed failed, $(grep -c '^skip' "$results") skipped"
((!failed))
