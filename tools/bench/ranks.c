// SPDX-License-Identifier: MIT
/* Several processes that pin memory at the same moment, as the ranks of a job do at its start. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "base/util.h"
#include "bench.h"
#include "cli/cli.h"

/* A rank answers each request with the sentence of its failure, or with an empty one. */
struct request {
	enum {
		RANK_START,
		RANK_PIN,
		RANK_RELEASE,
	} step;
	int device; /* -1: no GPU */
	enum peer_id peer;
	size_t size;
};

struct rank {
	struct gpu gpu;
	struct peers peers;
	const struct peer *open; /* the peer that @state belongs to, or NULL */
	void *state, *block;
};

static void log_nothing(enum pinned_log_level level, const char *message, void *arg)
{
}

static int rank_start(struct rank *rank, int device)
{
	int err = 0;

	if (device >= 0)
		err = gpu_open(&rank->gpu, device);
	else /* The benchmark has already said that there is no GPU. */
		pinned_set_log(log_nothing, NULL);
	peers_load(&rank->peers, &rank->gpu, false);
	return err;
}

static int rank_pin(struct rank *rank, const struct peer *peer, size_t size)
{
	int err;

	if (!peer->allocator)
		return error_set(ENODEV, "the allocator has not started");
	err = peer_open(peer, &rank->gpu, &rank->state);
	if (err)
		return err;
	rank->open = peer;
	return peer->allocator->alloc(rank->state, size, NULL, &rank->block) ? peer_error(peer) : 0;
}

static void rank_release(struct rank *rank)
{
	if (rank->block)
		rank->open->allocator->free(rank->state, rank->block, NULL);
	if (rank->open)
		rank->open->allocator->close(rank->state);
	rank->open = NULL;
	rank->block = NULL;
}

/* Serves requests until the benchmark closes its end of the socket, or dies. */
static void rank_serve(int socket)
{
	struct rank rank = { .gpu.device = -1 };
	struct request request;

	while (recv(socket, &request, sizeof(request), 0) == sizeof(request)) {
		char answer[ERROR_MAX];
		int err = 0;

		if (request.step == RANK_START)
			err = rank_start(&rank, request.device);
		else if (request.step == RANK_PIN)
			err = rank_pin(&rank, &rank.peers.list[request.peer], request.size);
		else
			rank_release(&rank);
		snprintf(answer, sizeof(answer), "%s", err ? pinned_last_error() : "");
		send(socket, answer, sizeof(answer), MSG_NOSIGNAL);
	}
}

int ranks_fork(struct ranks *ranks)
{
	while (ranks->count < BENCH_RANKS) {
		int ends[2];
		pid_t pid;

		if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
			return error_errno("making a socket for a rank");
		pid = fork();
		if (pid < 0) {
			int err = error_errno("starting a rank");

			close(ends[0]);
			close(ends[1]);
			return err;
		}
		ranks->sockets[ranks->count] = ends[0];
		ranks->pids[ranks->count++] = pid;
		if (!pid) {
			for (int i = 0; i < ranks->count; i++)
				close(ranks->sockets[i]);
			rank_serve(ends[1]);
			_exit(0);
		}
		close(ends[1]);
	}
	return 0;
}

void ranks_end(struct ranks *ranks)
{
	for (int i = 0; i < ranks->count; i++)
		close(ranks->sockets[i]);
	for (int i = 0; i < ranks->count; i++)
		waitpid(ranks->pids[i], NULL, 0);
	ranks->count = 0;
}

/* Sends the request to all the ranks, and only then waits for their answers. */
static int ranks_ask(const struct ranks *ranks, struct request request)
{
	int err = 0;

	for (int i = 0; i < ranks->count; i++)
		send(ranks->sockets[i], &request, sizeof(request), MSG_NOSIGNAL);
	for (int i = 0; i < ranks->count; i++) {
		char answer[ERROR_MAX];

		if (recv(ranks->sockets[i], answer, sizeof(answer), 0) != sizeof(answer))
			err = error_set(EIO, "rank %d has died", i);
		else if (answer[0])
			err = error_set(EIO, "rank %d: %s", i, answer);
	}
	return err;
}

/* No rank lets go of its block before all have theirs, since that would slow the others down. */
static void ranks_sample(struct bench *bench, enum peer_id peer, size_t size, struct row *row)
{
	struct request pin = { .step = RANK_PIN, .peer = peer, .size = size };
	uint64_t start = clock_ns();

	if (ranks_ask(&bench->ranks, pin))
		bench_fail(bench, row);
	else
		row_add(row, seconds_of(clock_ns() - start));
	if (ranks_ask(&bench->ranks, (struct request){ .step = RANK_RELEASE }))
		bench_fail(bench, row);
}

void bench_ranks(struct bench *bench)
{
	static const enum peer_id ids[] = { OURS_HOST, DRIVER_HOST };
	/* Together they take at most half of the memory that is available. */
	size_t size = round_up(MIN(bench->size, bench->available / BENCH_RANKS) / 2, HUGE_PAGE);
	struct request start = { .step = RANK_START, .device = bench->gpu.device };
	struct metric *metric = bench_metric(bench, "ranks.block", UNIT_SECONDS,
					     "%d processes each pin %s at once, from nothing",
					     BENCH_RANKS, SIZE_TEXT(size));
	int err;

	cli_progress("ranks", 0, bench->repeat);
	err = ranks_ask(&bench->ranks, start);
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		struct row *row = bench_row(bench, metric, ids[i]);

		if (err && !row->missing[0])
			bench_fail(bench, row);
	}
	for (int round = 0; round < bench->repeat; round++) {
		cli_progress("ranks", round, bench->repeat);
		for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
			if (!metric->rows[i].missing[0])
				ranks_sample(bench, ids[i], size, &metric->rows[i]);
		}
	}
	ranks_end(&bench->ranks);
	metric_target(metric, "the lead over cudaHostAlloc", metric_lead(metric, 1), AT_LEAST, 3);
}
