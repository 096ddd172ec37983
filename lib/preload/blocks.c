// SPDX-License-Identifier: MIT
#include "preload/blocks.h"

#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>

static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static uint64_t last_serial;
/* Changed under the lock but read without it, so that no lock is taken until there is a block. */
static _Atomic size_t count;

/* A thread that forks holds the lock while it runs other fork handlers, which may free a block. */
static THREAD_LOCAL unsigned int lock_depth;

static void table_lock(void)
{
	if (!lock_depth++)
		pthread_mutex_lock(&lock);
}

static void table_unlock(void)
{
	if (!--lock_depth)
		pthread_mutex_unlock(&lock);
}

static void fork_setup(void)
{
	pthread_atfork(table_lock, table_unlock, table_unlock);
}

/* Ranges that overlap are equal. */
static int block_compare(const void *left, const void *right)
{
	const struct block *a = left, *b = right;

	if (a->start < b->start)
		return b->start - a->start < a->size ? 0 : -1;
	return a->start - b->start < b->size ? 0 : 1;
}

static struct block *block_overlapping(const struct block *range)
{
	struct block **node = tfind(range, &tree, block_compare);

	return node ? *node : NULL;
}

bool blocks_add(uintptr_t start, size_t size, unsigned int flags)
{
	struct block *block = malloc(sizeof(*block)), **node;
	bool added;

	if (!block)
		return false;
	pthread_once(&fork_once, fork_setup);
	table_lock();
	*block = (struct block){ start, size, flags, ++last_serial, false };
	node = tsearch(block, &tree, block_compare);
	added = node && *node == block;
	count += added;
	table_unlock();
	if (!added)
		free(block);
	return added;
}

bool blocks_find(uintptr_t start, size_t size, struct block *copy)
{
	const struct block *block;

	if (!count)
		return false;
	table_lock();
	block = block_overlapping(&(struct block){ .start = start, .size = size });
	if (block)
		*copy = *block;
	table_unlock();
	return block;
}

static void block_copy(const void *node, VISIT visit, void *arg)
{
	struct block **next = arg;

	if (visit == postorder || visit == leaf)
		*(*next)++ = **(struct block *const *)node;
}

size_t blocks_list(struct block **copies)
{
	struct block *next;

	*copies = NULL;
	if (!count)
		return 0;
	table_lock();
	next = *copies = calloc(count, sizeof(*next));
	if (next)
		twalk_r(tree, block_copy, &next);
	table_unlock();
	return (size_t)(next - *copies);
}

bool blocks_claim(const struct block *copy)
{
	struct block *block;
	bool claimed;

	table_lock();
	block = block_overlapping(copy);
	claimed = block && block->serial == copy->serial && !block->claimed;
	if (claimed)
		block->claimed = true;
	table_unlock();
	return claimed;
}

void blocks_unclaim(const struct block *copy)
{
	struct block *block;

	table_lock();
	block = block_overlapping(copy);
	if (block)
		block->claimed = false;
	table_unlock();
}

void blocks_remove(const struct block *copy)
{
	struct block *block;

	table_lock();
	block = block_overlapping(copy);
	tdelete(copy, &tree, block_compare);
	count--;
	table_unlock();
	free(block);
}
