// SPDX-License-Identifier: MIT
/* A user's program, in the common subset of C99 and C++11. */
#include <pinned.h>

#include <fcntl.h>
#include <stdio.h>

int main(void)
{
	struct pinned_stats stats;
	struct pinned_pool *pool;
	void *block;

	stats.size = sizeof(stats);
	if (pinned_host_pool_create(NULL, &pool) || pinned_alloc(pool, 4, &block) ||
	    pinned_read(pool, open("/proc/self/exe", O_RDONLY), 0, 4, block) ||
	    pinned_pool_stats(pool, &stats)) {
		fprintf(stderr, "%s\n", pinned_last_error());
		return 1;
	}
	printf("libpinned %s read %.3s, registered %d\n", pinned_version(), (char *)block + 1,
	       stats.registered);
	return pinned_free(pool, block) || pinned_pool_destroy(pool);
}
