/* SPDX-License-Identifier: MIT */
/* PyTorch's allocators, from a plug-in that `make bench` builds against the installed PyTorch. */
#ifndef PINNED_BENCH_TORCH_PEER_H
#define PINNED_BENCH_TORCH_PEER_H

#include "cli/allocator.h"

/* The plug-in lies beside the command and exports one struct torch_peer. */
#define TORCH_PEER_FILE "pinned-bench-torch.so"
#define TORCH_PEER_SYMBOL "pinned_torch_peer"

struct torch_peer {
	const char *version;
	struct allocator host;
	struct allocator host_register; /* pinned_use_cuda_host_register, 8 threads */
	struct allocator device;
	struct allocator device_expandable; /* expandable_segments */
};

#endif
