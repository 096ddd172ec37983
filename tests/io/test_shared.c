// SPDX-License-Identifier: MIT
/* Regions shared between processes, on each backend that this machine has. Runs on a GPU too. */
#include <dirent.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "fixture.h"

#define SIZE (4 * MIB)

static const char *backend;
static struct pinned_pool *host;
static int sockets[2];

struct envelope {
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct msghdr message;
	struct iovec vector;
	char byte;
};

static struct msghdr *envelope_init(struct envelope *envelope)
{
	memset(envelope, 0, sizeof(*envelope));
	envelope->vector = (struct iovec){ &envelope->byte, 1 };
	envelope->message = (struct msghdr){ .msg_iov = &envelope->vector,
					     .msg_iovlen = 1,
					     .msg_control = envelope->control,
					     .msg_controllen = sizeof(envelope->control) };
	return &envelope->message;
}

static void region_send(int socket, struct pinned_shared *region)
{
	struct envelope envelope;
	struct cmsghdr *header = CMSG_FIRSTHDR(envelope_init(&envelope));
	int fd;

	assert_ok(pinned_shared_export(region, &fd));
	*header = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	assert_cmp(sendmsg(socket, &envelope.message, 0), ==, 1);
	close(fd);
}

static struct pinned_shared *region_receive(int socket, struct pinned_pool *pool)
{
	struct pinned_shared *region;
	struct envelope envelope;
	int fd;

	assert_cmp(recvmsg(socket, envelope_init(&envelope), 0), ==, 1);
	memcpy(&fd, CMSG_DATA((struct cmsghdr *)envelope.control), sizeof(fd));
	assert_ok(pinned_shared_import(pool, fd, &region));
	close(fd);
	return region;
}

static struct pinned_pool *backend_pool(const char *cuda)
{
	char settings[64];

	snprintf(settings, sizeof(settings), "backend:%s,cuda:%s", backend, cuda);
	return host_pool(settings);
}

static struct pinned_shared *region_new(struct pinned_pool *pool, size_t size)
{
	struct pinned_shared *region;

	assert_ok(pinned_shared_create(pool, size, &region));
	return region;
}

static void need_backend(void)
{
	const char *missing = NULL;

	if (!strcmp(backend, "kmod") && access("/dev/pinned", R_OK | W_OK))
		missing = "the module is not loaded";
	else if (!strcmp(backend, "hugetlb") && os_field("/proc/meminfo", "HugePages_Free:") < 16)
		missing = "no hugetlb pages are reserved";
	else if (!strcmp(backend, "thp") && !os_has_shared_thp())
		missing = "this kernel has no shared huge pages";
	if (missing)
		test_skip(missing);
	assert_that(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
}

static void scene_open(void)
{
	gpu_use(0);
	host = backend_pool("require");
}

static bool is_zero(const char *data, size_t size)
{
	return !data[0] && !memcmp(data, data + 1, size - 1);
}

static void inheritor(void *arg)
{
	assert_that(pattern_matches(pinned_shared_data(arg), SIZE, 1));
	pattern_fill(pinned_shared_data(arg), SIZE, 2);
	assert_ok(pinned_shared_close(arg));
}

static void a_forked_child_writes_for_the_gpu(void **state)
{
	struct pinned_shared *region;

	need_backend();
	scene_open();
	region = region_new(host, SIZE - 100);
	assert_cmp(pinned_shared_size(region), ==, SIZE);
	assert_true(is_zero(pinned_shared_data(region), SIZE));
	gpu_fill(pinned_shared_data(region), SIZE, 1);
	child_join(child_start(inheritor, region));
	assert_true(gpu_matches(pinned_shared_data(region), SIZE, 2));
	assert_error(pinned_pool_destroy(host), EBUSY, NULL);
	assert_ok(pinned_shared_close(region));
	assert_ok(pinned_pool_destroy(host));
}

static void importer(void *arg)
{
	struct pinned_shared *region = region_receive(sockets[1], NULL);
	CUcontext ctx;

	assert_cmp(pinned_shared_size(region), ==, SIZE);
	pattern_fill(pinned_shared_data(region), SIZE, 3);
	assert_ok(pinned_shared_close(region));
	assert_cmp(cuCtxGetCurrent(&ctx), ==, CUDA_ERROR_NOT_INITIALIZED);
}

static void a_worker_imports_over_a_socket_without_cuda(void **state)
{
	struct pinned_shared *region;
	pid_t worker;

	need_backend();
	worker = child_start(importer, NULL);
	scene_open();
	region = region_new(host, SIZE);
	region_send(sockets[0], region);
	child_join(worker);
	assert_true(gpu_matches(pinned_shared_data(region), SIZE, 3));
	assert_ok(pinned_shared_close(region));
	assert_ok(pinned_pool_destroy(host));
}

static void exporter(void *arg)
{
	struct pinned_pool *pool = backend_pool("off");
	struct pinned_shared *region = region_new(pool, SIZE);

	assert_ok(pinned_read(pool, file_new(SIZE, 4), 0, SIZE, pinned_shared_data(region)));
	region_send(sockets[1], region);
	assert_ok(pinned_shared_close(region));
	assert_ok(pinned_pool_destroy(pool));
}

static void a_region_outlives_its_maker_and_is_registered_on_import(void **state)
{
	struct pinned_shared *region;

	need_backend();
	child_join(child_start(exporter, NULL));
	scene_open();
	region = region_receive(sockets[0], host);
	assert_true(gpu_matches(pinned_shared_data(region), SIZE, 4));
	assert_ok(pinned_shared_close(region));
	assert_ok(pinned_pool_destroy(host));
}

static void an_export_is_sealed_and_exposes_its_region_alone(void **state)
{
	struct pinned_shared *regions[2];
	struct stat st[2];
	int fds[2];

	need_backend();
	scene_open();
	pattern_fill(block_new(host, SIZE), SIZE, 5);
	for (int i = 0; i < 2; i++) {
		regions[i] = region_new(host, SIZE);
		assert_ok(pinned_shared_export(regions[i], &fds[i]));
		assert_true(fcntl(fds[i], F_GETFD) & FD_CLOEXEC);
		assert_cmp(ftruncate(fds[i], SIZE / 2), ==, -1);
		assert_cmp(ftruncate(fds[i], 2 * SIZE), ==, -1);
		assert_that(!fstat(fds[i], &st[i]));
		assert_cmp(st[i].st_size, ==, SIZE);
		assert_true(is_zero(pinned_shared_data(regions[i]), SIZE));
		pattern_fill(pinned_shared_data(regions[i]), SIZE, 6);
	}
	assert_cmp(st[0].st_ino, !=, st[1].st_ino);
	for (int i = 0; i < 2; i++)
		assert_ok(pinned_shared_close(regions[i]));
	assert_ok(pinned_pool_destroy(host));
}

static void endless_writer(void *arg)
{
	struct pinned_shared *region = region_receive(sockets[1], NULL);

	for (uint64_t seed = 10;; seed++) {
		pattern_fill(pinned_shared_data(region), SIZE, seed);
		if (seed == 10)
			assert_cmp(write(sockets[1], "", 1), ==, 1);
	}
}

/* Leaves out the folders of other tests, which may be running now. */
static size_t shm_files(void)
{
	DIR *dir = opendir("/dev/shm");
	size_t count = 0;

	for (struct dirent *entry; dir && (entry = readdir(dir));)
		count += strstr(entry->d_name, "pinned") &&
			 !strstr(entry->d_name, "libpinned-test-");
	if (dir)
		closedir(dir);
	return count;
}

static void workers_killed_in_mid_write_harm_nothing(void **state)
{
	const size_t named_regions = shm_files();
	struct os_usage before = { 0 };

	need_backend();
	scene_open();
	for (int round = 0; round < 10; round++) {
		pid_t worker = child_start(endless_writer, NULL);
		struct pinned_shared *region = region_new(host, SIZE);
		char byte;

		assert_true(is_zero(pinned_shared_data(region), SIZE));
		region_send(sockets[0], region);
		assert_cmp(read(sockets[0], &byte, 1), ==, 1);
		assert_that(!kill(worker, SIGKILL) && waitpid(worker, NULL, 0) == worker);
		pattern_fill(pinned_shared_data(region), SIZE, 7);
		assert_true(gpu_matches(pinned_shared_data(region), SIZE, 7));
		assert_cmp(shm_files(), ==, named_regions);
		assert_ok(pinned_shared_close(region));
		if (!round)
			before = os_usage();
	}
	assert_cmp(os_usage().descriptors, ==, before.descriptors);
	assert_cmp(os_usage().mapped_bytes, ==, before.mapped_bytes);
	assert_ok(pinned_pool_destroy(host));
}

static void recorded_work_is_waited_for(void **state)
{
	struct pinned_shared *region;
	struct gate *gate;
	CUstream stream;
	void *device;
	char *data;

	need_backend();
	scene_open();
	stream = stream_new();
	device = gpu_buffer(SIZE);
	region = region_new(host, SIZE);
	data = pinned_shared_data(region);
	pattern_fill(data, SIZE, 8);
	gate = gate_close(stream);
	stream_copy(stream, device, data, SIZE);
	assert_ok(pinned_record_work(host, data + 5, stream));
	assert_error(pinned_wait(host, data, 0), ETIMEDOUT, NULL);
	gate_open_in(gate, 100);
	assert_ok(pinned_shared_close(region));
	assert_true(gate_is_open(gate));
	gate_open(gate);
	assert_true(gpu_matches(device, SIZE, 8));
	assert_ok(pinned_pool_destroy(host));
}

static void only_regions_can_be_imported(void **state)
{
	int unsealed = memfd_create("unsealed", MFD_ALLOW_SEALING);
	struct pinned_shared *region;

	assert_that(!ftruncate(unsealed, SIZE));
	assert_error(pinned_shared_import(NULL, unsealed, &region), EINVAL, NULL);
	assert_error(pinned_shared_import(NULL, file_new(SIZE, 1), &region), EINVAL, NULL);
	assert_error(pinned_shared_import(NULL, -1, &region), EBADF, NULL);
	host = host_pool("host_max:8M");
	assert_error(pinned_shared_create(host, 0, &region), EINVAL, NULL);
	assert_error(pinned_shared_create(host, 16 * MIB, &region), ENOMEM, "host_max");
	assert_error(pinned_shared_create(host, SIZE_MAX, &region), ENOMEM, NULL);
	assert_ok(pinned_pool_destroy(host));
}

int main(void)
{
	static const char *const backends[] = { "kmod", "hugetlb", "thp", "pages" };
	static const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_forked_child_writes_for_the_gpu),
		cmocka_unit_test(a_worker_imports_over_a_socket_without_cuda),
		cmocka_unit_test(a_region_outlives_its_maker_and_is_registered_on_import),
		cmocka_unit_test(an_export_is_sealed_and_exposes_its_region_alone),
		cmocka_unit_test(workers_killed_in_mid_write_harm_nothing),
		cmocka_unit_test(recorded_work_is_waited_for),
	};
	static const struct CMUnitTest input[] = { cmocka_unit_test(only_regions_can_be_imported) };

	for (size_t i = 0; i < ARRAY_SIZE(backends); i++) {
		backend = backends[i];
		GROUP_RUN(backend, tests);
	}
	GROUP_RUN("input", input);
	return groups_finish();
}
