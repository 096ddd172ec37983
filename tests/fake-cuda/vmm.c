// SPDX-License-Identifier: MIT
/* Virtual memory management: address ranges, physical handles and mappings. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

#define GRANULE FAKE_CUDA_GRANULE
#define HOST_ACCESS (1U << MAX_DEVICES)

/* A handle; its mappings keep the memory after it is released. */
struct allocation {
	struct backing *backing;
};

void *reservations;

static CUresult vmm_check(const char *call)
{
	return switches.no_vmm ? CUDA_ERROR_NOT_SUPPORTED : capture_check_unsafe(call);
}

static CUresult location_device(CUmemLocation location, int *device)
{
	if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id >= 0) {
		*device = ON_HOST;
		return CUDA_SUCCESS;
	}
	if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
		return CUDA_ERROR_INVALID_VALUE;
	*device = location.id;
	return device_valid(*device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuMemGetAllocationGranularity(size_t *granule, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags flags)
{
	int device;

	ENTER(cuMemGetAllocationGranularity);
	if (switches.no_vmm)
		return CUDA_ERROR_NOT_SUPPORTED;
	TRY(location_device(prop->location, &device));
	*granule = GRANULE;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t align, CUdeviceptr hint,
			     unsigned long long flags)
{
	struct span *span;
	uintptr_t start;

	ENTER(cuMemAddressReserve);
	TRY(vmm_check(__func__));
	if (!size || size % GRANULE || (align & (align - 1)) || flags)
		return CUDA_ERROR_INVALID_VALUE;
	start = os_reserve(hint, size, align > GRANULE ? align : GRANULE);
	if (!start)
		return CUDA_ERROR_OUT_OF_MEMORY;
	span = zalloc(sizeof(*span));
	*span = (struct span){ start, size };
	span_insert(&reservations, span);
	state.address_ranges++;
	*ptr = start;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
	struct span *span;

	ENTER(cuMemAddressFree);
	TRY(vmm_check(__func__));
	span = span_find(&reservations, ptr, 1);
	if (!span || span->start != ptr || span->size != size || span_find(&areas, ptr, size)) {
		violation(FAKE_CUDA_BAD_RELEASE, "%#llx+%#zx is not a whole, empty address range",
			  ptr, size);
		return CUDA_ERROR_INVALID_VALUE;
	}
	span_remove(&reservations, span);
	free(span);
	os_unmap(ptr, size);
	state.address_ranges--;
	return CUDA_SUCCESS;
}

/* Takes over a reference to @backing. */
static CUmemGenericAllocationHandle allocation_new(struct backing *backing)
{
	struct allocation *allocation = handle_new(HANDLE_MEMORY, sizeof(*allocation));

	allocation->backing = backing;
	state.handles++;
	return (uintptr_t)allocation;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	struct backing *backing;
	int device;

	ENTER(cuMemCreate);
	TRY(vmm_check(__func__));
	if (!size || size % GRANULE || flags || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED)
		return CUDA_ERROR_INVALID_VALUE;
	TRY(location_device(prop->location, &device));
	TRY(backing_new(device, size, &backing));
	backing->exportable = device != ON_HOST &&
			      prop->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
	*handle = allocation_new(backing);
	return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *ptr)
{
	const struct area *area;

	ENTER(cuMemRetainAllocationHandle);
	TRY(vmm_check(__func__));
	area = area_at((uintptr_t)ptr);
	if (!area || area->kind != AREA_MAPPED)
		return CUDA_ERROR_INVALID_VALUE;
	area->backing->refs++;
	*handle = allocation_new(area->backing);
	return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *exported, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType type, unsigned long long flags)
{
	struct allocation *allocation = (struct allocation *)(uintptr_t)handle;
	struct backing *backing;
	int fd;

	ENTER(cuMemExportToShareableHandle);
	TRY(vmm_check(__func__));
	TRY(handle_check(HANDLE_MEMORY, allocation));
	backing = allocation->backing;
	if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !backing->exportable)
		return CUDA_ERROR_INVALID_VALUE;
	if (!backing->shared) {
		fd = memfd_create("fake-cuda", MFD_CLOEXEC);
		if (fd < 0 || ftruncate(fd, (off_t)backing->size)) {
			close(fd);
			return CUDA_ERROR_OUT_OF_MEMORY;
		}
		TRY(backing_share(backing, fd));
	}
	fd = fcntl(backing->fd, F_DUPFD_CLOEXEC, 0);
	*(int *)exported = fd;
	return fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

/* The memory is taken to be device 0's, and counts against it once more. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *exported,
					CUmemAllocationHandleType type)
{
	int fd = (int)(intptr_t)exported;
	struct backing *backing;
	struct stat file;
	CUresult result;

	ENTER(cuMemImportFromShareableHandle);
	TRY(vmm_check(__func__));
	if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &file))
		return CUDA_ERROR_INVALID_VALUE;
	TRY(backing_new(0, file.st_size, &backing));
	result = backing_share(backing, fcntl(fd, F_DUPFD_CLOEXEC, 0));
	if (result)
		backing_put(backing);
	else
		*handle = allocation_new(backing);
	return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	struct allocation *allocation = (struct allocation *)(uintptr_t)handle;

	ENTER(cuMemRelease);
	TRY(vmm_check(__func__));
	TRY(handle_check(HANDLE_MEMORY, allocation));
	handle_forget(HANDLE_MEMORY, allocation);
	backing_put(allocation->backing);
	free(allocation);
	state.handles--;
	return CUDA_SUCCESS;
}

/* The CPU gets at host memory too, once cuMemSetAccess() has let it. */
static CUresult pages_alias(const struct backing *backing, uintptr_t addr)
{
	if (syscall(SYS_mremap, backing->pages, 0L, backing->size,
		    (long)(MREMAP_MAYMOVE | MREMAP_FIXED), addr) == -1)
		return CUDA_ERROR_OUT_OF_MEMORY;
	syscall(SYS_mprotect, addr, backing->size, (long)PROT_NONE);
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
		  unsigned long long flags)
{
	struct allocation *allocation = (struct allocation *)(uintptr_t)handle;
	struct backing *backing;
	struct span *range;

	ENTER(cuMemMap);
	TRY(vmm_check(__func__));
	TRY(handle_check(HANDLE_MEMORY, allocation));
	backing = allocation->backing;
	if (offset || size != backing->size)
		return CUDA_ERROR_NOT_SUPPORTED;
	range = span_find(&reservations, ptr, 1);
	if (flags || ptr % GRANULE || !range || ptr + size > range->start + range->size ||
	    span_find(&areas, ptr, size))
		return CUDA_ERROR_INVALID_VALUE;
	if (backing->pages)
		TRY(pages_alias(backing, ptr));
	area_new(AREA_MAPPED, ptr, size, backing->device)->backing = backing;
	backing->refs++;
	state.mappings++;
	return CUDA_SUCCESS;
}

/* Whether whole mappings fill the range without a gap. */
static bool mappings_fill(uintptr_t addr, size_t size)
{
	uintptr_t end = addr + size;

	while (addr < end) {
		const struct area *area = area_at(addr);

		if (!area || area->kind != AREA_MAPPED || area->span.start != addr)
			return false;
		addr += area->span.size;
	}
	return size && addr == end;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
	struct area *area;

	ENTER(cuMemUnmap);
	TRY(vmm_check(__func__));
	if (!mappings_fill(ptr, size)) {
		violation(FAKE_CUDA_BAD_RELEASE, "%#llx+%#zx is not a run of whole mappings", ptr,
			  size);
		return CUDA_ERROR_INVALID_VALUE;
	}
	queue_check_unused((struct span){ ptr, size }, __func__);
	while ((area = span_find(&areas, ptr, size)))
		area_free(area);
	return CUDA_SUCCESS;
}

static CUresult area_set_access(struct area *area, const CUmemAccessDesc *desc)
{
	unsigned int bit;
	int device;

	TRY(location_device(desc->location, &device));
	if (device == ON_HOST) {
		if (!area->backing->pages)
			return CUDA_ERROR_NOT_SUPPORTED;
		syscall(SYS_mprotect, area->span.start, area->span.size,
			(long)(desc->flags ? PROT_READ | PROT_WRITE : PROT_NONE));
	} else if (switches.no_peer && area->device != ON_HOST && area->device != device) {
		return CUDA_ERROR_INVALID_DEVICE;
	}
	bit = device == ON_HOST ? HOST_ACCESS : 1U << device;
	area->access = desc->flags ? area->access | bit : area->access & ~bit;
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *descs, size_t count)
{
	ENTER(cuMemSetAccess);
	TRY(vmm_check(__func__));
	if (!count || !mappings_fill(ptr, size))
		return CUDA_ERROR_INVALID_VALUE;
	for (uintptr_t addr = ptr; addr < ptr + size; addr += area_at(addr)->span.size)
		for (size_t i = 0; i < count; i++)
			TRY(area_set_access(area_at(addr), &descs[i]));
	return CUDA_SUCCESS;
}
