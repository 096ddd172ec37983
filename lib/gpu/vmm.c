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
	CUmemGenericAllocationHandle handles[]; /* by a piece's first grain; then span.joined */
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

static CUmemGenericAllocationHandle *piece_handle(struct span *span, uintptr_t addr)
{
	struct reservation *reservation = container_of(span, struct reservation, span);

	return &reservation->handles[(addr - span->addr) / reservation->vmm->config.grain];
}

static size_t piece_size(const struct span *span, uintptr_t addr)
{
	return span->grain ? piece_ceiling(span, addr + 1) - addr : span->size;
}

/* The first grain's flag is left alone, as the owner of the piece below may be reading it. */
static void piece_join(struct span *span, uintptr_t addr, size_t size, bool joined)
{
	if (span->grain)
		memset((bool *)span->joined + (addr - span->addr) / span->grain + 1, joined,
		       size / span->grain - 1);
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
	size_t size = MAX(least, config->reservation), grains;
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

	grains = size / config->grain;
	reservation = calloc(1, sizeof(*reservation) +
					grains * (sizeof(reservation->handles[0]) + sizeof(bool)));
	pthread_mutex_lock(&vmm->lock);
	err = reservation ? heap_stock(&vmm->addresses, 1) : error_no_memory();
	if (!err) {
		reservation->span = (struct span){
			.addr = addr,
			.size = size,
			.grain = config->divisible ? config->grain : 0,
			.joined = (bool *)&reservation->handles[grains],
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
	gap = heap_smaller(&vmm->unmapped, NULL, 0);
	addr = gap ? gap->addr : 0;
	pthread_mutex_unlock(&vmm->lock);
	return addr;
}

/* -EAGAIN if no gap is wide enough. */
static int addresses_claim(struct vmm *vmm, size_t size, bool from_top, struct extent *extent)
{
	struct heap_range *gap;
	int err;

	pthread_mutex_lock(&vmm->lock);
	gap = heap_smaller(&vmm->unmapped, NULL, size);
	err = gap ? heap_stock(&vmm->addresses, 1) : -EAGAIN;
	if (!err) {
		*extent = (struct extent){ gap->span, gap->addr + (from_top ? gap->size - size : 0),
					   size };
		heap_put(&vmm->addresses, heap_take(&vmm->addresses, gap, extent->addr, size),
			 &vmm->mapped, 0);
	}
	pthread_mutex_unlock(&vmm->lock);
	return err;
}

/* If the heap cannot allocate its metadata, the addresses are never reused, which is harmless. */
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
	uint64_t start = clock_ns();
	size_t done = 0;
	int err = 0;

	for (const struct extent *extent = extents; extent < extents + count; extent++) {
		for (size_t at = 0, size; at < extent->size && !err; at += size) {
			size = piece_size(extent->span, extent->addr + at);
			err = DRIVER(vmm,
				     mem_map(addr + done, size, 0,
					     *piece_handle(extent->span, extent->addr + at), 0),
				     "cuMemMap");
			done += err ? 0 : size;
		}
	}
	if (!err)
		err = access_apply(vmm, addr, done);
	if (err && done)
		cuda.mem_unmap(addr, done);
	vmm->config.meter->register_ns += clock_ns() - start;
	return err;
}

/* Releases the pieces in the first @made bytes, and gives up all the addresses. */
static void extent_empty(struct vmm *vmm, const struct extent *extent, size_t made)
{
	for (uintptr_t addr = extent->addr, size; addr < extent->addr + made; addr += size) {
		size = piece_size(extent->span, addr);
		METERED(vmm->config.meter, cuda.mem_release(*piece_handle(extent->span, addr)));
		piece_join(extent->span, addr, size, false);
	}
	addresses_return(vmm, extent);
}

static int extent_fill(struct vmm *vmm, const struct extent *extent, size_t piece)
{
	const struct vmm_config *config = &vmm->config;
	uint64_t start = clock_ns();
	size_t made = 0;
	int err = 0;

	while (made < extent->size) {
		size_t left = extent->size - made;
		size_t size = left < piece + piece / 2 ? left : piece;

		err = DRIVER(vmm,
			     mem_create(piece_handle(extent->span, extent->addr + made), size,
					&config->prop, 0),
			     "cuMemCreate");
		if (err)
			break;
		piece_join(extent->span, extent->addr + made, size, true);
		made += size;
	}
	config->meter->fault_ns += clock_ns() - start;
	if (!err)
		err = pieces_map(vmm, extent->addr, extent, 1);
	if (err)
		extent_empty(vmm, extent, made);
	return err;
}

int vmm_grow(struct vmm *vmm, size_t size, size_t piece, bool apart, struct extent *extent)
{
	struct cuda_scope scope;
	int err = cuda_enter(&scope, vmm->config.ctx);

	if (err)
		return err;
	while ((err = addresses_claim(vmm, size, apart, extent)) == -EAGAIN) {
		err = reservation_add(vmm, size);
		if (err)
			break;
	}
	if (!err)
		err = extent_fill(vmm, extent, piece);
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
	if (!err)
		extent_empty(vmm, extent, extent->size);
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
