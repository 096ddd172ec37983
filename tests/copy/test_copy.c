// SPDX-License-Identifier: MIT
/* pinned_copy(). The preload's contract compares the same copies with the driver's own. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

#include "gpu/either.h"
#include "support/os.h"
#include "support/rng.h"

#define LARGE (72 * MIB)
#define MARGIN ((size_t)4096)
#define JUNK 0x5a

static char *host_new(size_t size)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	assert_that(memory != MAP_FAILED);
	return memory;
}

/* Copies enough for the library to start its rings. Returns device memory with pattern 0. */
static char *copies_start(void)
{
	char *host = host_new(LARGE), *device;

	gpu_use(0);
	device = gpu_buffer(LARGE);
	pattern_fill(host, LARGE, 0);
	assert_ok(pinned_copy(device, host, LARGE, NULL));
	munmap(host, LARGE);
	return device;
}

/* Only the fake driver can say that it was given ordinary memory. */
static uint64_t left_to_driver(void)
{
	return ON_FAKE ? fake_cuda_state().pageable_copies : 0;
}

static bool is_junk(const char *bytes, size_t size)
{
	return bytes[0] == JUNK && !memcmp(bytes, bytes + 1, size - 1);
}

static void round_trip(char *device, char *host, size_t size, uint64_t seed, CUstream stream)
{
	pattern_fill(host, size, seed);
	assert_ok(pinned_copy(device, host, size, stream));
	memset(host, JUNK, size);
	assert_ok(pinned_copy(host, device, size, stream));
	require(pattern_matches(host, size, seed), "%zu bytes at %p were changed", size, host);
}

static void any_size_arrives_whole_and_alone(void **state)
{
	static const size_t sizes[] = { MIB,	     MIB + 1,	   2 * MIB,	 2 * MIB + 1,
					5 * MIB - 1, 9 * MIB + 77, 33 * MIB + 5, 69 * MIB + 63 };
	char *device = copies_start(), *host = host_new(LARGE), edge[MARGIN];
	CUstream streams[] = { NULL, stream_new(), CU_STREAM_PER_THREAD };
	uint64_t before = left_to_driver();

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		char *on_device = device + MARGIN + i * 37 % 64, *on_host = host + MARGIN + i * 9;

		memset(host, JUNK, sizes[i] + 3 * MARGIN);
		assert_cuda(cuMemsetD8((CUdeviceptr)device, JUNK, sizes[i] + 3 * MARGIN));
		assert_cuda(cuCtxSynchronize());
		round_trip(on_device, on_host, sizes[i], i, streams[i % ARRAY_SIZE(streams)]);
		assert_cmp(left_to_driver(), ==, before);
		assert_that(is_junk(on_host - MARGIN, MARGIN));
		assert_that(is_junk(on_host + sizes[i], MARGIN));
		assert_ok(pinned_copy(edge, on_device - MARGIN, MARGIN, NULL));
		assert_that(is_junk(edge, MARGIN));
		assert_ok(pinned_copy(edge, on_device + sizes[i], MARGIN, NULL));
		assert_that(is_junk(edge, MARGIN));
		assert_that(gpu_matches(on_device, sizes[i], i));
		before = left_to_driver();
	}
}

static void bad_arguments_write_nothing(void **state)
{
	char *device = copies_start(), *host = host_new(2 * LARGE);

	assert_ok(pinned_copy(NULL, NULL, 0, NULL));
	assert_error(pinned_copy(NULL, host, 1, NULL), EINVAL, "destination");
	assert_error(pinned_copy(device, NULL, LARGE, NULL), EINVAL, "source");
	memset(host, JUNK, LARGE + 1);
	assert_error(pinned_copy(device, host, LARGE + 1, NULL), EINVAL, "copy");
	assert_error(pinned_copy(host, device + 1, LARGE, NULL), EINVAL, "copy");
	assert_that(is_junk(host, LARGE + 1));
	assert_that(gpu_matches(device, LARGE, 0));
	if (ON_FAKE)
		fake_cuda_violations_clear();
}

static void a_few_copies_get_no_thread_and_no_ring(void **state)
{
	char *host = host_new(4 * MIB), *device;
	struct os_usage before;

	gpu_use(0);
	device = gpu_buffer(4 * MIB);
	assert_cuda(cuMemcpyHtoD((CUdeviceptr)device, host, 4 * MIB));
	before = os_usage();
	for (unsigned int i = 0; i < 100; i++)
		round_trip(device, host, i < 4 ? 4 * MIB : MIB - 1, i, NULL);
	assert_cmp(os_usage().threads, ==, before.threads);
	if (ON_FAKE)
		assert_cmp(fake_cuda_state().registered_bytes, ==, 0);
}

static void the_setting_turns_it_off(void **state)
{
	if (!ON_FAKE)
		test_skip("only the fake driver counts copies");
	setenv("PINNED_CONF", "Copy = OFF", 1);
	assert_that(gpu_matches(copies_start(), LARGE, 0));
	assert_cmp(fake_cuda_state().registered_bytes, ==, 0);
}

static void one_cpu_gets_no_helper_and_no_slower_copy(void **state)
{
	char *host = host_new(LARGE), *device;
	size_t threads;
	cpu_set_t one;

	if (SANITIZED)
		test_skip("a sanitizer may start a thread of its own");
	unsetenv("PINNED_CONF");
	gpu_use(0);
	device = gpu_buffer(LARGE);
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_cmp(sched_setaffinity(0, sizeof(one), &one), ==, 0);
	threads = os_usage().threads;
	pattern_fill(host, LARGE, 1);
	assert_ok(pinned_copy(device, host, LARGE, NULL));
	host = host_new(LARGE);
	assert_ok(pinned_copy(host, device, LARGE, NULL));
	assert_that(pattern_matches(host, LARGE, 1));
	assert_cmp(left_to_driver(), ==, 0);
	round_trip(device, host, 4 * MIB, 2, NULL);
	assert_cmp(left_to_driver(), ==, ON_FAKE ? 2 : 0);
	assert_eventually(os_usage().threads == threads);
}

static bool process_rests(void)
{
	struct timespec before, after;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &before);
	sleep_ms(200);
	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &after);
	return before.tv_sec == after.tv_sec && after.tv_nsec - before.tv_nsec < 10000000;
}

static void idle_helpers_use_no_cpu(void **state)
{
	copies_start();
	assert_eventually(process_rests());
}

/* The driver takes 2 MiB without waiting. The rings take as much, and then leave it to the driver.
 */
static void small_uploads_do_not_wait_and_free_their_source(void **state)
{
	char *device = copies_start(), *host = host_new(MIB);
	CUstream stream = stream_new();
	struct gate *gate = gate_close(stream);

	for (unsigned int i = 0; i < 3; i++) {
		pattern_fill(host, MIB, i + 1);
		assert_ok(pinned_copy(device + i * MIB, host, MIB, stream));
	}
	memset(host, JUNK, MIB);
	assert_that(!gate_is_open(gate));
	gate_open(gate);
	assert_cuda(cuStreamSynchronize(stream));
	for (unsigned int i = 0; i < 3; i++)
		assert_that(gpu_matches(device + i * MIB, MIB, i + 1));
	if (ON_FAKE)
		assert_cmp(fake_cuda_state().registered_bytes, <=, 64 * MIB);
}

static void a_held_stream_holds_up_no_other(void **state)
{
	char *device = copies_start(), *host = host_new(LARGE);
	CUstream held = stream_new(), other = stream_new();
	struct gate *gate = gate_close(held);

	assert_ok(pinned_copy(device, host, MIB, held));
	round_trip(device + MIB, host, 40 * MIB, 1, other);
	assert_cmp(left_to_driver(), ==, 0);
	assert_that(!gate_is_open(gate));
	gate_open(gate);
	assert_cuda(cuStreamSynchronize(held));
}

static void copies_follow_the_streams_work(void **state)
{
	char *device = copies_start(), *host = host_new(8 * MIB);
	CUstream stream = stream_new();
	struct gate *first = gate_close(stream), *second;

	gate_open_in(first, 50);
	assert_cuda(cuMemsetD8Async((CUdeviceptr)device, JUNK, 8 * MIB, stream));
	assert_ok(pinned_copy(host, device, 8 * MIB, stream));
	assert_that(is_junk(host, 8 * MIB));

	second = gate_close(stream);
	gate_open_in(second, 50);
	assert_cuda(cuMemsetD8Async((CUdeviceptr)device, JUNK, 8 * MIB, stream));
	round_trip(device, host, 8 * MIB, 1, stream);
	gate_open(first);
	gate_open(second);
}

static void a_captured_copy_reads_at_each_launch(void **state)
{
	char *device = copies_start(), *host = host_new(8 * MIB);
	CUstream stream = stream_new();
	CUgraphExec graph;

	capture_begin(stream);
	assert_ok(pinned_copy(device, host, 8 * MIB, stream));
	graph = capture_end(stream);
	for (unsigned int seed = 1; seed < 3; seed++) {
		pattern_fill(host, 8 * MIB, seed);
		assert_cuda(cuGraphLaunch(graph, stream));
		assert_cuda(cuStreamSynchronize(stream));
		assert_that(gpu_matches(device, 8 * MIB, seed));
	}
	assert_cuda(cuGraphExecDestroy(graph));
}

struct crowd {
	char *device;
	CUstream streams[4];
};

/* These threads have no current context. */
static void crowd_copy(unsigned int index, void *arg)
{
	const struct crowd *crowd = arg;
	char *host = host_new(16 * MIB);
	struct rng rng = { index + 1 };

	for (size_t round = 0; round < scaled(48); round++)
		round_trip(crowd->device + index * 16 * MIB, host, MIB + rng_below(&rng, 7 * MIB),
			   rng_next(&rng), crowd->streams[index]);
}

static void threads_copy_at_once(void **state)
{
	struct crowd crowd = { .device = copies_start() };

	crowd.streams[1] = stream_new();
	crowd.streams[2] = stream_new();
	threads_run(ARRAY_SIZE(crowd.streams), crowd_copy, &crowd);
}

struct rival {
	char *device;
	atomic_bool done;
};

/* Thread 0 copies, while thread 1 fills the same memory on the same stream. */
static void rival_run(unsigned int index, void *arg)
{
	struct rival *rival = arg;
	char *host = host_new(40 * MIB);

	gpu_use(0);
	for (unsigned char fill = 0; index && !rival->done; fill++) {
		assert_cuda(cuMemsetD8Async((CUdeviceptr)rival->device, fill, 40 * MIB, NULL));
		assert_cuda(cuStreamSynchronize(NULL));
		/* The fake driver's lock is not fair, and the copies would starve. */
		if (ON_FAKE)
			sleep_ms(1);
	}
	for (size_t round = 0; !index && round < 3 + scaled(24); round++) {
		size_t size = (size_t[]){ 2, 8, 40 }[round % 3] * MIB;

		memset(host, JUNK, size);
		assert_ok(pinned_copy(rival->device, host, size, NULL));
		assert_ok(pinned_copy(host, rival->device, size, NULL));
		require(!memcmp(host, host + 1, size - 1), "%zu bytes were torn", size);
	}
	rival->done = true;
}

static void another_threads_work_comes_before_or_after(void **state)
{
	struct rival rival = { .device = copies_start() };

	threads_run(2, rival_run, &rival);
}

static void slow_kernel_queue(void *unused)
{
	fake_cuda_delay(NULL, 100);
}

static void context_await(void *unused)
{
	assert_cuda(cuCtxSynchronize());
}

/* So it is while another thread waits for the stream in a call that has the driver locked. */
static void a_long_copy_ends_without_the_driver(void **state)
{
	char *device;

	if (!ON_FAKE)
		test_skip("only the fake driver stalls on request");
	device = copies_start();
	fake_cuda_hook("cuGraphLaunch", slow_kernel_queue, NULL);
	fake_cuda_hook("cuStreamQuery", context_await, NULL);
	round_trip(device, host_new(LARGE), LARGE, 1, NULL);
	assert_cmp(left_to_driver(), ==, 0);
}

static void capture_begin_once(void *stream)
{
	if (fake_cuda_calls("cuGraphLaunch")) {
		fake_cuda_hook("cuStreamIsCapturing", NULL, NULL);
		capture_begin(stream);
	}
}

static void a_capture_that_begins_during_a_long_copy_survives(void **state)
{
	CUstream blocking;
	char *device;

	if (!ON_FAKE)
		test_skip("only the fake driver can be interrupted on request");
	device = copies_start();
	assert_cuda(cuStreamCreate(&blocking, 0));
	fake_cuda_reset();
	fake_cuda_hook("cuStreamIsCapturing", capture_begin_once, blocking);
	assert_ok(pinned_copy(device, host_new(LARGE), LARGE, NULL));
	assert_cuda(cuGraphExecDestroy(capture_end(blocking)));
}

static volatile sig_atomic_t stream_was_idle;

/* The test raises the signal itself, at a point where the fake driver holds no lock. */
static void stream_look(int number)
{
	/* NOLINTNEXTLINE(bugprone-signal-handler) */
	stream_was_idle = !fake_cuda_state().queued && fake_cuda_calls("cuStreamQuery");
}

static void signal_raise(void *unused)
{
	raise(SIGUSR1);
}

static void a_signal_handler_never_finds_a_long_copy_half_done(void **state)
{
	char *device;

	if (!ON_FAKE)
		test_skip("only the fake driver can be interrupted on request");
	device = copies_start();
	signal(SIGUSR1, stream_look);
	fake_cuda_reset();
	fake_cuda_hook("cuGraphLaunch", signal_raise, NULL);
	assert_ok(pinned_copy(device, host_new(LARGE), LARGE, NULL));
	assert_that(stream_was_idle);
}

static void a_part_of_a_mapping_stays_a_part(void **state)
{
	char *device = copies_start(), *host = host_new(2 * LARGE);

	assert_ok(pinned_copy(host + MIB + 16, device, LARGE, NULL));
	host = mremap(host, 2 * LARGE, 4 * LARGE, MREMAP_MAYMOVE);
	assert_that(host != MAP_FAILED);
	assert_that(pattern_matches(host + MIB + 16, LARGE, 0));
	assert_that(!os_resident(host + LARGE + 4 * MIB, MIB));
}

static void a_fresh_block_of_malloc_gets_huge_pages(void **state)
{
	char *device = copies_start(), *host, mode[64] = "never]";
	FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
	size_t before = os_field("/proc/vmstat", "thp_fault_fallback ");

	if (file && fgets(mode, sizeof(mode), file))
		fclose(file);
	if (SANITIZED || strstr(mode, "never]"))
		test_skip("this needs glibc's malloc() and transparent huge pages");
	assert_cmp(posix_memalign((void **)&host, 64, LARGE), ==, 0);
	assert_ok(pinned_copy(host, device, LARGE, NULL));
	assert_that(os_mapped("AnonHugePages:") >= LARGE / 2 ||
		    os_field("/proc/vmstat", "thp_fault_fallback ") > before);
	host = realloc(host, 2 * LARGE);
	assert_that(host && pattern_matches(host, LARGE, 0));
	if (!strstr(mode, "[always]")) {
		host[LARGE + 8 * MIB] = 1;
		assert_that(!os_resident(host + LARGE + 8 * MIB - 8 * KIB, 1));
		assert_that(!os_resident(host + LARGE + 8 * MIB + 8 * KIB, 1));
	}
	free(host);
}

static char *lazy_part, *lazy_address;
static pid_t lazy_thread;

static void lazy_fill(int number, siginfo_t *fault, void *context)
{
	lazy_address = fault->si_addr;
	lazy_thread = thread_id();
	mprotect(lazy_part, 4 * MIB, PROT_READ | PROT_WRITE);
	memset(lazy_part, JUNK, 4 * MIB);
}

static void the_programs_handler_gets_its_faults(void **state)
{
	char *device = copies_start(), *host = host_new(16 * MIB);

	if (SANITIZED)
		test_skip("the sanitizer keeps the signal to itself");
	sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = lazy_fill, .sa_flags = SA_SIGINFO },
		  NULL);
	round_trip(device, host, 16 * MIB, 1, NULL);
	assert_cmp(left_to_driver(), ==, 0);

	memset(host, JUNK, 12 * MIB);
	lazy_part = host + 9 * MIB;
	memset(lazy_part, 0, 4 * MIB);
	memset(lazy_part + 4 * MIB, JUNK, 3 * MIB);
	mprotect(lazy_part, 4 * MIB, PROT_NONE);
	assert_ok(pinned_copy(device, host, 16 * MIB, NULL));
	assert_cmp(lazy_thread, ==, thread_id());
	memset(host, 0, 16 * MIB);
	assert_ok(pinned_copy(host, device, 16 * MIB, NULL));
	assert_that(is_junk(host, 16 * MIB));

	lazy_part = host_new(16 * MIB);
	mprotect(lazy_part, 4 * MIB, PROT_NONE);
	assert_ok(pinned_copy(lazy_part + 64, device, 15 * MIB, NULL));
	assert_cmp(lazy_address, >=, lazy_part + 64);
}

static void the_ring_serves_again_after_a_reset(void **state)
{
	char *host = host_new(8 * MIB);
	CUdeviceptr device;

	copies_start();
	assert_cuda(cuDevicePrimaryCtxReset_v2(0));
	gpu_use(0);
	assert_cuda(cuMemAlloc(&device, 8 * MIB));
	round_trip((char *)device, host, 8 * MIB, 1, NULL);
	assert_cmp(left_to_driver(), ==, 0);
}

static void child_copy(void *device)
{
	assert_error(pinned_copy(device, host_new(8 * MIB), 8 * MIB, NULL), ENODEV, "fork");
}

static void a_child_is_refused_and_the_parent_goes_on(void **state)
{
	char *device = copies_start();

	child_join(child_start(child_copy, device));
	round_trip(device, host_new(8 * MIB), 8 * MIB, 1, NULL);
}

static void any_failure_of_ours_goes_to_the_driver(void **state)
{
	static const char *const calls[] = {
		"cuMemcpyHtoDAsync",
		"cuMemcpyDtoHAsync",
		"cuEventRecord",
		"cuEventQuery",
		"cuEventCreate",
		"cuStreamSynchronize",
		"cuStreamIsCapturing",
		"cuCtxGetId",
		"cuGraphCreate",
		"cuGraphAddMemcpyNode",
		"cuGraphAddBatchMemOpNode",
		"cuGraphInstantiateWithFlags",
		"cuGraphLaunch",
		"cuStreamQuery",
	};
	char *device, *host = host_new(17 * MIB);
	CUstream stream;

	if (!ON_FAKE)
		test_skip("only the fake driver fails on request");
	device = copies_start();
	stream = stream_new();
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		uint64_t failures = fake_cuda_state().failures_injected;

		for (unsigned int nth = 1; nth < 5; nth++) {
			fake_cuda_fail(calls[i], nth, CUDA_ERROR_OUT_OF_MEMORY);
			round_trip(device, host, MIB * 3, i * 10 + nth, stream);
			round_trip(device, host, 17 * MIB, i * 10 + nth + 5, stream);
		}
		fake_cuda_fail(calls[i], 0, CUDA_SUCCESS);
		require(fake_cuda_state().failures_injected > failures, "%s is unused", calls[i]);
	}
}

static void a_failure_does_not_make_a_small_upload_wait(void **state)
{
	char *device, *host = host_new(MIB);
	CUstream stream;

	if (!ON_FAKE)
		test_skip("only the fake driver fails on request");
	device = copies_start();
	stream = stream_new();
	fake_cuda_hold(stream);
	fake_cuda_fail("cuEventRecord", 1, CUDA_ERROR_OUT_OF_MEMORY);
	pattern_fill(host, MIB, 1);
	assert_ok(pinned_copy(device, host, MIB, stream));
	round_trip(device + MIB, host_new(40 * MIB), 40 * MIB, 2, stream_new());
	fake_cuda_release(stream);
	assert_that(gpu_matches(device, MIB, 1));
}

static void a_ring_that_is_refused_is_not_asked_for_each_time(void **state)
{
	char *device;

	if (!ON_FAKE)
		test_skip("only the fake driver fails on request");
	fake_cuda_fail_from("cuMemHostRegister", 1, CUDA_ERROR_OUT_OF_MEMORY);
	device = copies_start();
	round_trip(device, host_new(4 * MIB), 4 * MIB, 1, NULL);
	assert_cmp(fake_cuda_calls("cuMemHostRegister"), <, 3);
	assert_cmp(fake_cuda_state().events, ==, 0);
}

static void a_gpu_with_the_cpus_page_tables_copies_by_itself(void **state)
{
	if (!ON_FAKE)
		test_skip("it needs such a GPU");
	fake_cuda_set("FAKE_CUDA_HOST_PAGE_TABLES", 1);
	copies_start();
	assert_cmp(left_to_driver(), ==, 1);
}

static void each_gpu_gets_its_own_ring(void **state)
{
	CUdeviceptr second;

	if (!ON_FAKE)
		test_skip("it needs two GPUs");
	copies_start();
	gpu_use(1);
	assert_cuda(cuMemAlloc(&second, 4 * MIB));
	round_trip((char *)second, host_new(4 * MIB), 4 * MIB, 1, NULL);
	assert_cmp(left_to_driver(), ==, 0);
	assert_cmp(fake_cuda_state().registrations, ==, 2);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(any_size_arrives_whole_and_alone),
		cmocka_unit_test(bad_arguments_write_nothing),
		cmocka_unit_test(a_few_copies_get_no_thread_and_no_ring),
		cmocka_unit_test(the_setting_turns_it_off),
		cmocka_unit_test(one_cpu_gets_no_helper_and_no_slower_copy),
		cmocka_unit_test(idle_helpers_use_no_cpu),
		cmocka_unit_test(small_uploads_do_not_wait_and_free_their_source),
		cmocka_unit_test(a_held_stream_holds_up_no_other),
		cmocka_unit_test(copies_follow_the_streams_work),
		cmocka_unit_test(a_captured_copy_reads_at_each_launch),
		cmocka_unit_test(threads_copy_at_once),
		cmocka_unit_test(another_threads_work_comes_before_or_after),
		cmocka_unit_test(a_long_copy_ends_without_the_driver),
		cmocka_unit_test(a_capture_that_begins_during_a_long_copy_survives),
		cmocka_unit_test(a_signal_handler_never_finds_a_long_copy_half_done),
		cmocka_unit_test(a_part_of_a_mapping_stays_a_part),
		cmocka_unit_test(a_fresh_block_of_malloc_gets_huge_pages),
		cmocka_unit_test(the_programs_handler_gets_its_faults),
		cmocka_unit_test(the_ring_serves_again_after_a_reset),
		cmocka_unit_test(a_child_is_refused_and_the_parent_goes_on),
		cmocka_unit_test(any_failure_of_ours_goes_to_the_driver),
		cmocka_unit_test(a_failure_does_not_make_a_small_upload_wait),
		cmocka_unit_test(a_ring_that_is_refused_is_not_asked_for_each_time),
		cmocka_unit_test(a_gpu_with_the_cpus_page_tables_copies_by_itself),
		cmocka_unit_test(each_gpu_gets_its_own_ring),
	};

	/* The tests must not depend on how busy the machine is. */
	setenv("PINNED_CONF", "copy:always", 1);
	GROUP_RUN("copy", tests);
	return groups_finish();
}
