// SPDX-License-Identifier: MIT
#include "player.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

static void arrays_free(struct player *player)
{
	if (player->streams)
		gpu_streams_destroy(player->streams + 1, player->trace->streams);
	free(player->streams);
	free(player->slots);
}

int player_open(struct player *player, const struct trace *trace, const struct gpu *gpu,
		const struct allocator *allocator)
{
	int err;

	*player = (struct player){ .trace = trace, .gpu = gpu, .allocator = allocator };
	player->streams = calloc((size_t)trace->streams + 1, sizeof(CUstream));
	player->slots = calloc((size_t)trace->slots + 1, sizeof(*player->slots));
	if (player->streams && player->slots)
		err = gpu_streams_create(gpu, player->streams + 1, trace->streams);
	else
		err = error_set(ENOMEM, "the trace does not fit in memory");
	if (!err && allocator->open(gpu->device, &player->state))
		err = error_set(EIO, "%s", allocator->error());
	if (err)
		arrays_free(player);
	return err;
}

void player_close(struct player *player)
{
	player_rewind(player);
	player->allocator->close(player->state);
	arrays_free(player);
}

static int event_run(struct player *player, const struct trace_event *event)
{
	struct player_slot *slot = &player->slots[event->slot];
	void *block = slot->block;
	int err;

	slot->stream = player->streams[event->stream];
	slot->block = NULL;
	if (event->is_free)
		return player->allocator->free(player->state, block, slot->stream);
	err = player->allocator->alloc(player->state, event->size, slot->stream, &block);
	if (!err)
		slot->block = block;
	return err;
}

int player_run(struct player *player, size_t end)
{
	uint64_t start = clock_ns();

	for (; player->next < end; player->next++) {
		const struct trace_event *event = &player->trace->events[player->next];

		if (event_run(player, event))
			return error_set(EIO, "line %u: %s", event->line,
					 player->allocator->error());
	}
	player->elapsed_ns += clock_ns() - start;
	return 0;
}

int player_rewind(struct player *player)
{
	for (size_t i = 0; i < player->trace->slots; i++) {
		struct player_slot *slot = &player->slots[i];
		void *block = slot->block;

		slot->block = NULL;
		if (block && player->allocator->free(player->state, block, slot->stream))
			return error_set(EIO, "%s", player->allocator->error());
	}
	player->next = 0;
	player->elapsed_ns = 0;
	return gpu_sync(player->gpu);
}
