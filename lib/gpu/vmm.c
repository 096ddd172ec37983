// SPDX-License-Identifier: MIT
#include "gpu/vmm.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"

struct reservation {
	struct span span;
	struct vmm *vmm;
	struct list link;
	CUmemGenericAllocationHandle pieces[];
};

struct access {
	CUmemAccessDesc list[CUDA_MAX_DEVICES + 1];
	size_t count;
};

struct vmm {
	struct vmm_config config;
	pthread_mutex_t lock;
	struct list reservations;
	struct heap addresses;
	struct heap_bin mapped, unmapped;
	struct access access;
};

#define DRIVER(vmm, call, what) cuda_check(METERED((vmm)->config.meter, cuda.call), what)

int vmm_create(const struct vmm_config *config, struct vmm **created)
{
	struct vmm *vmm = calloc(1, sizeof(*vmm));

	if (!vmm)
		return error_no_memory();
	vmm->config = *config;
	pthread_mutex_init(&vmm->lock, NULL);
	list_init(&vmm->reservations);
	heap_init(&vmm->addresses);
	heap_bin_init(&vmm->mapped);
	heap_bin_init(&vmm->unmapped);
	vmm->access.list[0].location = config->prop.location;
	vmm->access.list[0].flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	vmm->access.count = 1;
	*created = vmm;
	return 0;
}

void vmm_destroy(struct vmm *vmm)
{
	struct reservation *reservation, *next;
	struct cuda_scope scope;
	bool entered = !cuda_enter(&scope, vmm->config.ctx);

	list_for_each_safe(reservation, next, &vmm->reservations, link) {
		const struct heap_range *gap = heap_find(&vmm->addresses, reservation->span.addr);

		if (entered && gap->bin == &vmm->unmapped && gap->size == reservation->span.size)
			cuda.address_free(reservation->span.addr, reservation->span.size);
		free(reservation);
	}
	if (entered)
		cuda_leave(&scope);
	heap_destroy(&vmm->addresses);
	pthread_mutex_destroy(&vmm->lock);
	free(vmm);
}

struct vmm *vmm_of(const struct span *span)
{
	return container_of(span, struct reservation, span)->vmm;
}

static CUmemGenericAllocationHandle *extent_pieces(const struct vmm *vmm,
						   const struct extent *extent)
{
	struct reservation *reservation = container_of(extent->span, struct reservation, span);

	return &reservation->pieces[(extent->addr - extent->span->addr) / vmm->config.piece];
}

static int access_apply(struct vmm *vmm, uintptr_t addr, size_t size)
{
	struct access access;

	pthread_mutex_lock(&vmm->lock);
	access = vmm->access;
	pthread_mutex_unlock(&vmm->lock);
	return DRIVER(vmm, mem_set_access(addr, size, access.list, access.count), "cuMemSetAccess");
}

int vmm_grant(struct vmm *vmm, int device, const struct extent *extents, size_t count)
{
	CUmemAccessDesc grant = { { CU_MEM_LOCATION_TYPE_DEVICE, device },
				  CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	struct cuda_scope scope;
	bool known = false;
	int err;

	err = cuda_enter(&scope, vmm->config.ctx);
	if (err)
		return err;
	for (size_t i = 0; i < count && !err; i++)
		err = DRIVER(vmm, mem_set_access(extents[i].addr, extents[i].size, &grant, 1),
			     "cuMemSetAccess");
	cuda_leave(&scope);

	pthread_mutex_lock(&vmm->lock);
	for (size_t i = 0; i < vmm->access.count; i++)
		known |= !memcmp(&vmm->access.list[i], &grant, sizeof(grant));
	if (!err && !known)
		vmm->access.list[vmm->access.count++] = grant;
	pthread_mutex_unlock(&vmm->lock);
	return err;
}

static int reservation_add(struct vmm *vmm, size_t least)
{
	const struct vmm_config *config = &vmm->config;
	size_t size = MAX(least, config->reservation);
	struct reservation *reservation;
	CUdeviceptr addr;
	int err;

	err = DRIVER(vmm, address_reserve(&addr, size, 0, 0, 0), "cuMemAddressReserve");
	if (err == -ENOMEM && size > least) {
		size = least;
		err = DRIVER(vmm, address_reserve(&addr, size, 0, 0, 0), "cuMemAddressReserve");
	}
	if (err)
		return err;

	reservation = calloc(1, sizeof(*reservation) +
					size / config->piece * sizeof(reservation->pieces[0]));
	pthread_mutex_lock(&vmm->lock);
	err = reservation ? heap_stock(&vmm->addresses, 1) : error_no_memory();
	if (!err) {
		reservation->span = (struct span){
			.addr = addr,
			.size = size,
			.grain = config->divisible ? config->piece : 0,
			.divisible = config->divisible,
			.from_vmm = true,
			.generation = config->generation,
		};
		reservation->vmm = vmm;
		list_add_tail(&vmm->reservations, &reservation->link);
		heap_put(&vmm->addresses, heap_add(&vmm->addresses, &reservation->span, addr, size),
			 &vmm->unmapped, 0);
	}
	pthread_mutex_unlock(&vmm->lock);
	if (err) {
		cuda.address_free(addr, size);
		free(reservation);
	}
	return err;
}

/* Growing into the widest gap keeps successive growths next to each other. */
uintptr_t vmm_next_address(struct vmm *vmm)
{
	const struct heap_range *gap;
	uintptr_t addr;

	pthread_mutex_lock(&vmm->lock);
	gap = heap_smaller(&vmm->unmapped, NULL);
	addr = gap ? gap->addr : 0;
	pthread_mutex_unlock(&vmm->lock);
	return addr;
}

/* -EAGAIN if no gap is wide enough. */
static int addresses_claim(struct vmm *vmm, size_t size, struct extent *extent)
{
	struct heap_range *gap;
	int err;

	pthread_mutex_lock(&vmm->lock);
	gap = heap_smaller(&vmm->unmapped, NULL);
	err = gap && gap->size >= size ? heap_stock(&vmm->addresses, 1) : -EAGAIN;
	if (!err) {
		*extent = (struct extent){ gap->span, gap->addr, size };
		heap_put(&vmm->addresses, heap_take(&vmm->addresses, gap, gap->addr, size),
			 &vmm->mapped, 0);
	}
	pthread_mutex_unlock(&vmm->lock);
	return err;
}

/* Without metadata to split with, the addresses merely stay unused. */
static void addresses_return(struct vmm *vmm, const struct extent *extent)
{
	struct heap *heap = &vmm->addresses;

	pthread_mutex_lock(&vmm->lock);
	if (!heap_stock(heap, 1))
		heap_put(heap,
			 heap_take(heap, heap_find(heap, extent->addr), extent->addr, extent->size),
			 &vmm->unmapped, 0);
	pthread_mutex_unlock(&vmm->lock);
}

static int pieces_map(struct vmm *vmm, uintptr_t addr, const struct extent *extents, size_t count)
{
	size_t piece = vmm->config.piece, done = 0;
	uint64_t start = clock_ns();
	int err = 0;

	for (size_t i = 0; i < count && !err; i++) {
		const CUmemGenericAllocationHandle *pieces = extent_pieces(vmm, &extents[i]);

		for (size_t j = 0; j < extents[i].size / piece && !err; j++) {
			err = DRIVER(vmm, mem_map(addr + done, piece, 0, pieces[j], 0), "cuMemMap");
			done += err ? 0 : piece;
		}
	}
	if (!err)
		err = access_apply(vmm, addr, done);
	if (err && done)
		cuda.mem_unmap(addr, done);
	vmm->config.meter->register_ns += clock_ns() - start;
	return err;
}

static void pieces_release(struct vmm *vmm, const struct extent *extent, size_t count)
{
	const CUmemGenericAllocationHandle *pieces = extent_pieces(vmm, extent);

	for (size_t i = 0; i < count; i++)
		METERED(vmm->config.meter, cuda.mem_release(pieces[i]));
}

static int extent_fill(struct vmm *vmm, const struct extent *extent)
{
	CUmemGenericAllocationHandle *pieces = extent_pieces(vmm, extent);
	const struct vmm_config *config = &vmm->config;
	uint64_t start = clock_ns();
	size_t made = 0;
	int err = 0;

	while (made < extent->size / config->piece && !err) {
		err = DRIVER(vmm, mem_create(&pieces[made], config->piece, &config->prop, 0),
			     "cuMemCreate");
		made += !err;
	}
	config->meter->fault_ns += clock_ns() - start;
	if (!err)
		err = pieces_map(vmm, extent->addr, extent, 1);
	if (err) {
		pieces_release(vmm, extent, made);
		addresses_return(vmm, extent);
	}
	return err;
}

int vmm_grow(struct vmm *vmm, size_t size, struct extent *extent)
{
	struct cuda_scope scope;
	int err = cuda_enter(&scope, vmm->config.ctx);

	if (err)
		return err;
	while ((err = addresses_claim(vmm, size, extent)) == -EAGAIN) {
		err = reservation_add(vmm, size);
		if (err)
			break;
	}
	if (!err)
		err = extent_fill(vmm, extent);
	cuda_leave(&scope);
	return err;
}

int vmm_release(struct vmm *vmm, const struct extent *extent)
{
	struct cuda_scope scope;
	int err = cuda_enter(&scope, vmm->config.ctx);

	if (err)
		return err;
	err = DRIVER(vmm, mem_unmap(extent->addr, extent->size), "cuMemUnmap");
	if (!err) {
		pieces_release(vmm, extent, extent->size / vmm->config.piece);
		addresses_return(vmm, extent);
	}
	cuda_leave(&scope);
	return err;
}

int vmm_map(struct vmm *vmm, struct remapping *remapping)
{
	size_t size = remapping->size;
	struct cuda_scope scope;
	CUdeviceptr base = 0;
	int err = cuda_enter(&scope, vmm->config.ctx);

	if (err)
		return err;
	err = DRIVER(vmm, address_reserve(&base, size, 0, 0, 0), "cuMemAddressReserve");
	if (!err) {
		err = pieces_map(vmm, base, remapping->extents, remapping->count);
		if (err)
			cuda.address_free(base, size);
	}
	cuda_leave(&scope);
	remapping->addr = base;
	return err;
}

int vmm_unmap(struct vmm *vmm, const struct remapping *remapping)
{
	struct cuda_scope scope;
	int err = cuda_enter(&scope, vmm->config.ctx);

	if (err)
		return err;
	err = DRIVER(vmm, mem_unmap(remapping->addr, remapping->size), "cuMemUnmap");
	if (!err)
		METERED(vmm->config.meter, cuda.address_free(remapping->addr, remapping->size));
	cuda_leave(&scope);
	return err;
}
