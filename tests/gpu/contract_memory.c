// SPDX-License-Identifier: MIT
/* The driver contract: registered memory and virtual memory management. */
#include <fcntl.h>
#include <sys/mman.h>

#include "contract.h"

#define REGISTER_FLAGS (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)

static char *file_map(int fd, size_t size)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	assert_that(memory != MAP_FAILED);
	return memory;
}

static int file_new(size_t size)
{
	int fd = memfd_create("contract", MFD_CLOEXEC);

	assert_that(fd >= 0 && !ftruncate(fd, size));
	return fd;
}

struct facts {
	CUcontext context;
	unsigned int type, managed;
	int device;
	CUdeviceptr start;
	size_t size;
};

static struct facts facts_of(CUdeviceptr ptr)
{
	CUpointer_attribute names[] = {
		CU_POINTER_ATTRIBUTE_CONTEXT,	       CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
		CU_POINTER_ATTRIBUTE_IS_MANAGED,       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
		CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
	};
	struct facts facts = { .type = -1U, .managed = -1U, .device = -1 };
	void *values[] = { &facts.context, &facts.type,	 &facts.managed,
			   &facts.device,  &facts.start, &facts.size };

	expect_ok(cuPointerGetAttributes(ARRAY_SIZE(names), names, values, ptr));
	expect(facts.managed, 0);
	return facts;
}

static void a_copy_stays_inside_one_registration(void **state)
{
	CUdeviceptr buffer = (CUdeviceptr)gpu_buffer(2 * GRANULE), alias;
	char *memory = file_map(file_new(2 * GRANULE), 2 * GRANULE);
	CUstream stream = stream_new();
	struct facts facts = facts_of((CUdeviceptr)memory);

	expect(facts.type, 0);
	expect(facts.context, NULL);
	expect_ok(cuMemHostRegister(memory, GRANULE, REGISTER_FLAGS));
	expect_ok(cuMemHostRegister(memory + GRANULE, GRANULE, REGISTER_FLAGS));
	expect(cuMemHostRegister(memory + 4096, 4096, REGISTER_FLAGS),
	       CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
	facts = facts_of((CUdeviceptr)memory + GRANULE + 1);
	expect(facts.type, CU_MEMORYTYPE_HOST);
	expect(facts.start, memory + GRANULE);
	expect(facts.size, GRANULE);
	expect_ok(cuMemHostGetDevicePointer(&alias, memory + 8, 0));
	expect(alias, memory + 8);

	expect_ok(cuMemcpyHtoDAsync(buffer, memory + GRANULE, GRANULE, stream));
	expect(cuMemcpyHtoDAsync(buffer, memory, 2 * GRANULE, stream), CUDA_ERROR_INVALID_VALUE);
	expect(cuMemcpyDtoHAsync(memory + 1, buffer, GRANULE, stream), CUDA_ERROR_INVALID_VALUE);
	expect_violations(FAKE_CUDA_SPANNING_COPY, 2);

	expect(cuMemHostUnregister(memory + 4096), CUDA_ERROR_INVALID_VALUE);
	expect_ok(cuMemHostUnregister(memory));
	expect(cuMemHostUnregister(memory), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
	expect_violations(FAKE_CUDA_BAD_RELEASE, 2);
}

static void the_gpu_keeps_the_pages_that_were_registered(void **state)
{
	int fd = file_new(GRANULE);
	char *first = file_map(fd, GRANULE), *second = file_map(fd, GRANULE);

	expect_ok(cuMemHostRegister(first, GRANULE, REGISTER_FLAGS));
	expect_ok(cuMemHostRegister(second, GRANULE, REGISTER_FLAGS));
	pattern_fill(first, GRANULE, 1);
	expect_ok(cuMemHostUnregister(first));
	expect(gpu_matches(second, GRANULE, 1), true);

	/* The real driver silently serves stale bytes; the fake reports it. */
	pattern_fill(second, GRANULE, 2);
	expect(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, GRANULE), 0);
	expect(gpu_matches(second, GRANULE, 2), !ON_FAKE);
	expect(second[0] | second[1], 0);
	expect_violations(FAKE_CUDA_PAGES_LOST, 1);
}

static void pinned_copies_are_late_and_unregistering_waits(void **state)
{
	char *memory = file_map(file_new(2 * GRANULE), 2 * GRANULE);
	char *buffer = gpu_buffer(GRANULE);
	CUstream stream = stream_new();
	struct gate *gate;

	expect_ok(cuMemHostRegister(memory, GRANULE, REGISTER_FLAGS));
	gate = gate_close(stream);
	stream_copy(stream, buffer, memory, GRANULE);
	pattern_fill(memory, GRANULE, 2);
	expect_ok(cuMemHostRegister(memory + GRANULE, GRANULE, REGISTER_FLAGS));
	expect(gate_is_open(gate), false);

	gate_open_in(gate, 100);
	expect_ok(cuMemHostUnregister(memory + GRANULE));
	expect(gate_is_open(gate), true);
	gate_open(gate);
	expect_ok(cuStreamSynchronize(stream));
	expect(gpu_matches(buffer, GRANULE, 2), true);
}

static void plain_device_memory(void **state)
{
	CUstream stream = stream_new();
	size_t free_bytes, total;
	struct facts facts;
	struct gate *gate;
	CUdeviceptr ptr;

	expect_ok(cuMemGetInfo(&free_bytes, &total));
	expect(cuMemAlloc(&ptr, total + GRANULE), CUDA_ERROR_OUT_OF_MEMORY);
	expect(cuMemAlloc(&ptr, 0), CUDA_ERROR_INVALID_VALUE);
	assert_cuda(cuMemAlloc(&ptr, 2 * GRANULE));
	expect(ptr % 512, 0);
	facts = facts_of(ptr + GRANULE);
	expect(facts.type, CU_MEMORYTYPE_DEVICE);
	expect(facts.context, gpu_use(0));
	expect(facts.device, 0);
	expect(facts.start, ptr);
	expect(facts.size, 2 * GRANULE);
	expect(cuMemsetD8(ptr + 1, 0, 2 * GRANULE), CUDA_ERROR_INVALID_VALUE);
	expect_violations(FAKE_CUDA_BAD_ACCESS, 1);

	gate = gate_close(stream);
	gate_open_in(gate, 100);
	expect_ok(cuMemFree(ptr));
	expect(gate_is_open(gate), true);
	gate_open(gate);
}

static void range_open(CUdeviceptr addr, size_t size, unsigned int location)
{
	CUmemAccessDesc access = { { .type = location }, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

	expect_ok(cuMemSetAccess(addr, size, &access, 1));
}

static void handles_map_whole_and_may_alias(void **state)
{
	CUmemAllocationProp prop = memory_on(CU_MEM_LOCATION_TYPE_DEVICE);
	CUmemGenericAllocationHandle small, large;
	CUstream stream = stream_new();
	struct facts facts;
	struct gate *gate;
	CUdeviceptr base;
	size_t granule;

	expect_ok(cuMemGetAllocationGranularity(&granule, &prop, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
	expect(granule, GRANULE);
	assert_cuda(cuMemAddressReserve(&base, 8 * GRANULE, 0, 0, 0));
	expect(cuMemCreate(&small, GRANULE / 2, &prop, 0), CUDA_ERROR_INVALID_VALUE);
	assert_cuda(cuMemCreate(&small, GRANULE, &prop, 0));
	assert_cuda(cuMemCreate(&large, 2 * GRANULE, &prop, 0));
	expect(cuMemMap(base, GRANULE, 0, large, 0), CUDA_ERROR_NOT_SUPPORTED);
	expect(cuMemMap(base, GRANULE, GRANULE, large, 0), CUDA_ERROR_NOT_SUPPORTED);

	gate = gate_close(stream);
	expect_ok(cuMemMap(base, GRANULE, 0, small, 0));
	expect(cuMemMap(base, GRANULE, 0, small, 0), CUDA_ERROR_INVALID_VALUE);
	expect_ok(cuMemMap(base + GRANULE, 2 * GRANULE, 0, large, 0));
	expect_ok(cuMemMap(base + 3 * GRANULE, GRANULE, 0, small, 0));
	expect_ok(cuMemMap(base + 5 * GRANULE, GRANULE, 0, small, 0));
	range_open(base, 4 * GRANULE, CU_MEM_LOCATION_TYPE_DEVICE);
	expect_ok(cuMemUnmap(base + 5 * GRANULE, GRANULE));
	expect(gate_is_open(gate), false);
	gate_open(gate);

	/* Mappings keep the memory, and one copy may cross them. */
	expect_ok(cuMemRelease(small));
	expect_ok(cuMemRelease(large));
	gpu_fill((void *)base, 3 * GRANULE, 3);
	expect(gpu_matches((void *)base, 3 * GRANULE, 3), true);
	expect(gpu_matches((void *)(base + 3 * GRANULE), GRANULE, 3), true);
	facts = facts_of(base + GRANULE);
	expect(facts.type, CU_MEMORYTYPE_DEVICE);
	expect(facts.context, NULL);
	expect(facts.device, 0);
	expect(facts.start, base);
	expect(facts.size, 8 * GRANULE);

	expect(cuMemsetD8(base, 0, 5 * GRANULE), CUDA_ERROR_INVALID_VALUE);
	expect_violations(FAKE_CUDA_BAD_ACCESS, 1);
	expect(cuMemUnmap(base + GRANULE, GRANULE), CUDA_ERROR_INVALID_VALUE);
	expect_violations(FAKE_CUDA_BAD_RELEASE, 1);
	expect_ok(cuMemUnmap(base, 4 * GRANULE));
	expect_ok(cuMemAddressFree(base, 8 * GRANULE));
}

static void mappings_are_found_and_exported_one_by_one(void **state)
{
	const CUmemAllocationHandleType as_fd = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
	CUmemAllocationProp prop = memory_on(CU_MEM_LOCATION_TYPE_DEVICE);
	CUmemGenericAllocationHandle handle;
	CUdeviceptr base, start;
	size_t size;
	int fd;

	prop.requestedHandleTypes = as_fd;
	assert_cuda(cuMemAddressReserve(&base, 5 * GRANULE, 0, 0, 0));
	for (size_t i = 0; i < 2; i++) {
		assert_cuda(cuMemCreate(&handle, (i + 1) * GRANULE, &prop, 0));
		assert_cuda(cuMemMap(base + i * GRANULE, (i + 1) * GRANULE, 0, handle, 0));
		assert_cuda(cuMemRelease(handle));
	}
	range_open(base, 3 * GRANULE, CU_MEM_LOCATION_TYPE_DEVICE);
	gpu_fill((void *)(base + GRANULE), 2 * GRANULE, 5);

	assert_cuda(cuMemGetAddressRange(&start, &size, base + 2 * GRANULE + 1));
	expect(start, base + GRANULE);
	expect(size, 2 * GRANULE);
	assert_cuda(cuMemRetainAllocationHandle(&handle, (void *)start));
	assert_cuda(cuMemExportToShareableHandle(&fd, handle, as_fd, 0));
	expect_ok(cuMemRelease(handle));
	expect_ok(cuMemUnmap(base, 3 * GRANULE));

	/* The descriptor alone keeps the memory. */
	assert_cuda(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, as_fd));
	close(fd);
	assert_cuda(cuMemMap(base + 3 * GRANULE, size, 0, handle, 0));
	expect_ok(cuMemRelease(handle));
	range_open(base + 3 * GRANULE, size, CU_MEM_LOCATION_TYPE_DEVICE);
	expect(gpu_matches((void *)(base + 3 * GRANULE), size, 5), true);
	expect_ok(cuMemUnmap(base + 3 * GRANULE, size));
	expect_ok(cuMemAddressFree(base, 5 * GRANULE));
}

static void child_reads(void *memory)
{
	assert_that(pattern_matches(memory, GRANULE, 4));
}

static void the_driver_can_create_host_memory(void **state)
{
	CUmemAllocationProp prop = memory_on(CU_MEM_LOCATION_TYPE_HOST_NUMA);
	CUmemGenericAllocationHandle handle;
	CUdeviceptr base;

	assert_cuda(cuMemAddressReserve(&base, GRANULE, 0, 0, 0));
	assert_cuda(cuMemCreate(&handle, GRANULE, &prop, 0));
	assert_cuda(cuMemMap(base, GRANULE, 0, handle, 0));
	range_open(base, GRANULE, CU_MEM_LOCATION_TYPE_HOST_NUMA);
	range_open(base, GRANULE, CU_MEM_LOCATION_TYPE_DEVICE);
	expect(facts_of(base).type, CU_MEMORYTYPE_HOST);
	pattern_fill((void *)base, GRANULE, 4);
	expect(gpu_matches((void *)base, GRANULE, 4), true);
	child_join(child_start(child_reads, (void *)base));
	expect_ok(cuMemUnmap(base, GRANULE));
	expect_ok(cuMemRelease(handle));
	expect_ok(cuMemAddressFree(base, GRANULE));
}

void contract_memory_run(void)
{
	const struct CMUnitTest tests[] = {
		CONTRACT(a_copy_stays_inside_one_registration),
		CONTRACT(the_gpu_keeps_the_pages_that_were_registered),
		CONTRACT(pinned_copies_are_late_and_unregistering_waits),
		CONTRACT(plain_device_memory),
		CONTRACT(handles_map_whole_and_may_alias),
		CONTRACT(mappings_are_found_and_exported_one_by_one),
		CONTRACT(the_driver_can_create_host_memory),
	};

	GROUP_RUN("memory", tests);
}
