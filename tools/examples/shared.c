// SPDX-License-Identifier: MIT
/*
 * Worker processes write batches straight into the trainer's pinned memory.
 * Each worker gets a region of its own over a Unix socket, and one byte each way
 * says whose turn it is. Only the trainer touches CUDA.
 *
 *	cc shared.c $(pkg-config --cflags --libs libpinned) && ./a.out
 */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <pinned.h>

#define WORKERS 3
#define BATCHES 24
#define BATCH_SIZE ((size_t)4 << 20)
#define BATCH_WORDS (BATCH_SIZE / sizeof(uint32_t))

struct worker {
	struct pinned_shared *region;
	int socket;
};

/* One byte that carries a descriptor. */
struct envelope {
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct msghdr message;
	struct iovec vector;
	char byte;
};

static void check(int result)
{
	if (result)
		errx(1, "%s", pinned_last_error());
}

static struct msghdr *envelope_init(struct envelope *envelope)
{
	memset(envelope, 0, sizeof(*envelope));
	envelope->vector = (struct iovec){ .iov_base = &envelope->byte, .iov_len = 1 };
	envelope->message.msg_iov = &envelope->vector;
	envelope->message.msg_iovlen = 1;
	envelope->message.msg_control = envelope->control;
	envelope->message.msg_controllen = sizeof(envelope->control);
	return &envelope->message;
}

static void descriptor_send(int socket, int fd)
{
	struct envelope envelope;
	struct cmsghdr *header = CMSG_FIRSTHDR(envelope_init(&envelope));

	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	header->cmsg_len = CMSG_LEN(sizeof(fd));
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	if (sendmsg(socket, &envelope.message, MSG_NOSIGNAL) != 1)
		err(1, "sending a region");
}

static int descriptor_receive(int socket)
{
	struct envelope envelope;
	int fd;

	if (recvmsg(socket, envelope_init(&envelope), MSG_CMSG_CLOEXEC) != 1 ||
	    !CMSG_FIRSTHDR(&envelope.message))
		errx(1, "no region arrived");
	memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&envelope.message)), sizeof(fd));
	return fd;
}

static uint32_t sample(unsigned int batch, size_t index)
{
	return (batch * BATCH_WORDS + index) * 2654435761U;
}

/* Fills the region with each batch that it is asked for, until the trainer hangs up. */
static void worker_main(int socket)
{
	int fd = descriptor_receive(socket);
	struct pinned_shared *region;
	unsigned char batch;
	uint32_t *words;

	check(pinned_shared_import(NULL, fd, &region));
	close(fd);
	words = pinned_shared_data(region);
	while (recv(socket, &batch, 1, 0) == 1) {
		for (size_t i = 0; i < BATCH_WORDS; i++)
			words[i] = sample(batch, i);
		if (send(socket, &batch, 1, MSG_NOSIGNAL) != 1)
			break;
	}
	check(pinned_shared_close(region));
}

static void worker_start(struct worker *worker)
{
	int pair[2];
	pid_t pid;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) || (pid = fork()) < 0)
		err(1, "starting a worker");
	close(pair[!!pid]);
	worker->socket = pair[!pid];
	if (!pid) {
		worker_main(worker->socket);
		_exit(0);
	}
}

static void worker_equip(struct worker *worker, struct pinned_pool *host)
{
	int fd;

	check(pinned_shared_create(host, BATCH_SIZE, &worker->region));
	check(pinned_shared_export(worker->region, &fd));
	descriptor_send(worker->socket, fd);
	close(fd);
}

static void batch_request(struct worker *worker, unsigned char batch)
{
	if (send(worker->socket, &batch, 1, MSG_NOSIGNAL) != 1)
		errx(1, "a worker died");
}

/*
 * A trainer would call cudaMemcpyAsync() on the region here, then
 * pinned_record_work(), and pinned_wait() before giving it back to the worker.
 */
static void batch_consume(struct worker *worker, unsigned int batch)
{
	const uint32_t *words = pinned_shared_data(worker->region);
	unsigned char done;

	if (recv(worker->socket, &done, 1, 0) != 1)
		errx(1, "a worker died");
	for (size_t i = 0; i < BATCH_WORDS; i++) {
		if (words[i] != sample(batch, i))
			errx(1, "batch %u is wrong at word %zu", batch, i);
	}
}

int main(void)
{
	struct worker workers[WORKERS];
	struct pinned_pool *host;
	int status;

	for (int i = 0; i < WORKERS; i++)
		worker_start(&workers[i]);
	check(pinned_host_pool_create(NULL, &host));
	for (int i = 0; i < WORKERS; i++) {
		worker_equip(&workers[i], host);
		batch_request(&workers[i], i);
	}
	for (int batch = 0; batch < BATCHES; batch++) {
		batch_consume(&workers[batch % WORKERS], batch);
		if (batch + WORKERS < BATCHES)
			batch_request(&workers[batch % WORKERS], batch + WORKERS);
	}
	for (int i = 0; i < WORKERS; i++) {
		shutdown(workers[i].socket, SHUT_RDWR);
		check(pinned_shared_close(workers[i].region));
	}
	while (wait(&status) > 0) {
		if (status)
			errx(1, "a worker failed");
	}
	check(pinned_pool_destroy(host));
	printf("shared:      %d worker processes wrote %d batches of %zu MiB; all match\n", WORKERS,
	       BATCHES, BATCH_SIZE >> 20);
	return 0;
}
