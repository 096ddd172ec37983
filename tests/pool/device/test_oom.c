// SPDX-License-Identifier: MIT
/* Running out of memory: each step is taken only when the cheaper ones cannot serve. */
#include "device.h"

#define SIZE (64 * MIB)

struct rescue {
	unsigned int calls;
	size_t size;
	void *block; /* to give up */
	int answer;
};

static int rescue_try(struct pinned_pool *pool, size_t size, void *arg)
{
	struct rescue *rescue = arg;

	rescue->calls++;
	rescue->size = size;
	/* It would deadlock here if the pool held a lock. */
	stats_of(pool);
	assert_ok(pinned_free(pool, rescue->block));
	assert_ok(pinned_trim(pool, 0));
	rescue->block = NULL;
	return rescue->answer;
}

/* A private pool whose only block is free. */
static struct pinned_private *private_with_idle(struct pinned_pool *pool, unsigned int flags,
						size_t size, void **block)
{
	struct pinned_private *priv = private_new(pool, flags);

	*block = private_block_new(priv, size, NULL);
	assert_ok(pinned_free_async(pool, *block, NULL));
	return priv;
}

static void a_finished_fence_comes_before_growth(void **state)
{
	struct pinned_pool *pool = pool_capped(GIB);
	CUstream stream = stream_new();

	block_free_busy(pool, block_new_on(pool, SIZE, stream), SIZE, stream);
	fake_cuda_reset();
	block_new_on(pool, SIZE, stream_new());
	assert_cmp(calls_obtaining(), ==, 0);
	pool_finish(pool);
}

static void growth_comes_before_lending_and_waiting(void **state)
{
	struct pinned_pool *pool = pool_capped(GIB);
	CUstream stream = stream_new();
	void *idle;
	struct pinned_private *lender = private_with_idle(pool, PINNED_LEND, SIZE, &idle);

	assert_ok(pinned_pool_set(pool, "max_wait_ms:600000"));
	block_free_busy(pool, block_new_on(pool, SIZE, stream), SIZE, stream);
	block_new(pool, SIZE);
	assert_cmp(stats_of(pool).reserved_bytes, ==, 3 * SIZE);
	assert_cmp(private_reserved(lender), ==, SIZE);
	assert_ok(pinned_private_release(lender));
	pool_finish(pool);
}

static void lending_comes_before_releasing_any_cache(void **state)
{
	struct pinned_pool *pool = pool_capped(3 * SIZE + SIZE / 2);
	void *offered, *idle, *cached;
	struct pinned_private *before = private_with_idle(pool, 0, SIZE, &idle);
	struct pinned_private *lender = private_with_idle(pool, 0, SIZE, &offered);
	struct pinned_private *after = private_with_idle(pool, 0, SIZE, &idle);

	cached = block_new(pool, SIZE / 2);
	assert_ok(pinned_free(pool, cached));
	assert_ok(pinned_private_set_flags(lender, PINNED_LEND));
	fake_cuda_reset();
	assert_ptr_equal(block_new_on(pool, SIZE, NULL), offered);
	assert_cmp(calls_releasing(), ==, 0);
	assert_cmp(private_reserved(before), ==, SIZE);
	assert_cmp(private_reserved(after), ==, SIZE);
	assert_ok(pinned_private_release(before));
	assert_ok(pinned_private_release(lender));
	assert_ok(pinned_private_release(after));
	pool_finish(pool);
}

static void a_deleted_lender_is_not_consulted(void **state)
{
	struct pinned_pool *pool = pool_capped(2 * SIZE);
	struct pinned_private *empty = private_new(pool, PINNED_LEND);
	struct pinned_private *lender = private_new(pool, PINNED_LEND);
	void *survivor = private_block_new(lender, SIZE, NULL);

	assert_ok(pinned_free_async(pool, private_block_new(lender, SIZE, NULL), NULL));
	assert_ok(pinned_private_release(empty));
	assert_ok(pinned_private_release(lender));
	block_new(pool, SIZE);
	assert_refused(pool, SIZE, NULL);
	assert_ok(pinned_free(pool, survivor));
	block_new(pool, SIZE);
	assert_refused(pool, 512, NULL);
	pool_finish(pool);
}

static void a_private_pools_idle_memory_is_taken_back(void **state)
{
	struct pinned_pool *pool = pool_capped(8 * GIB);
	void *idle;
	struct pinned_private *priv = private_with_idle(pool, 0, 6 * GIB, &idle);
	void *block = block_new_on(pool, 7 * GIB, stream_new());

	assert_that(fake_cuda_reachable(0, block, 7 * GIB));
	assert_cmp(stats_of(pool).peak_reserved_bytes, <=, 8 * GIB);

	/* And the other way round. */
	assert_ok(pinned_free(pool, block));
	private_block_new(priv, 8 * GIB, NULL);
	assert_ok(pinned_private_release(priv));
	pool_finish(pool);
}

static void releasing_comes_before_waiting(void **state)
{
	struct pinned_pool *pool = pool_capped(2 * SIZE);
	CUstream stream = stream_new();
	void *idle;
	struct pinned_private *priv = private_with_idle(pool, 0, SIZE, &idle);

	assert_ok(pinned_pool_set(pool, "max_wait_ms:600000"));
	block_free_busy(pool, block_new_on(pool, SIZE, stream), SIZE, stream);
	block_new(pool, SIZE);
	assert_cmp(private_reserved(priv), ==, 0);
	assert_ok(pinned_private_release(priv));
	pool_finish(pool);
}

static void waiting_comes_before_the_callback(void **state)
{
	struct pinned_pool *pool = pool_capped(SIZE);
	struct rescue rescue = { .answer = 1 };
	CUstream stream = stream_new();
	void *block = block_new_on(pool, SIZE, stream);

	assert_ok(pinned_pool_set(pool, "max_wait_ms:60000"));
	assert_ok(pinned_pool_set_oom(pool, rescue_try, &rescue));
	fake_cuda_delay(stream, 100);
	assert_ok(pinned_free_async(pool, block, stream));
	block_new(pool, SIZE);
	assert_cmp(fake_cuda_state().queued, ==, 0);
	assert_cmp(rescue.calls, ==, 0);
	pool_finish(pool);
}

static void no_wait_that_could_not_help(void **state)
{
	struct pinned_pool *pool = pool_capped(2 * SIZE);
	CUstream stream = stream_new();

	assert_ok(pinned_pool_set(pool, "max_wait_ms:600000"));
	block_new(pool, SIZE);
	block_free_busy(pool, block_new_on(pool, SIZE, stream), SIZE, stream);
	assert_refused(pool, SIZE + GRANULE, NULL);
	pool_finish(pool);
}

static void the_callback_is_the_last_step(void **state)
{
	struct pinned_pool *pool = pool_capped(SIZE);
	struct rescue rescue = { .block = block_new(pool, SIZE), .answer = 1 };

	assert_ok(pinned_pool_set_oom(pool, rescue_try, &rescue));
	block_new(pool, SIZE - 1);
	assert_cmp(rescue.calls, ==, 1);
	assert_cmp(rescue.size, ==, SIZE - 1);
	assert_cmp(stats_of(pool).failures, ==, 0);

	assert_refused(pool, SIZE, NULL);
	assert_cmp(rescue.calls, ==, 1 + 3);
	rescue.answer = 0;
	assert_refused(pool, SIZE, NULL);
	assert_cmp(rescue.calls, ==, 1 + 3 + 1);
	assert_ok(pinned_pool_set_oom(pool, NULL, NULL));
	assert_refused(pool, SIZE, NULL);
	assert_cmp(rescue.calls, ==, 1 + 3 + 1);
	assert_cmp(stats_of(pool).failures, ==, 3);
	pool_finish(pool);
}

static void the_error_gives_the_figures(void **state)
{
	static const char *const words[] = { "device_max", "live",    "cached",	 "pending", "free",
					     "900 MiB",	   "300 MiB", "200 MiB", "100 MiB" };
	struct pinned_pool *pool = pool_capped(GIB);
	CUstream stream = stream_new();
	void *cached = block_new(pool, 100 * MIB), *block;

	block_new(pool, 300 * MIB);
	block = block_new(pool, 200 * MIB);
	fake_cuda_hold(stream);
	assert_ok(pinned_record_work(pool, block, stream));
	assert_ok(pinned_free_idle(pool, block));
	assert_ok(pinned_free_idle(pool, cached));
	assert_error(pinned_alloc(pool, 900 * MIB, &block), ENOMEM, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		require(strstr(pinned_last_error(), words[i]), "no \"%s\" in: %s", words[i],
			pinned_last_error());
	pool_finish(pool);
}

static void a_full_gpu_is_like_a_cap(void **state)
{
	struct pinned_pool *pool;
	CUdeviceptr foreign;
	void *block;

	fake_cuda_set("FAKE_CUDA_MEMORY", GIB);
	pool = pool_capped(64 * GIB);
	assert_cuda(cuMemAlloc(&foreign, 512 * MIB));
	assert_refused(pool, 2 * GIB, NULL);
	assert_cmp(fake_cuda_calls("cuMemCreate"), ==, 0);

	block = block_new(pool, 256 * MIB);
	block_new(pool, GRANULE);
	assert_ok(pinned_free(pool, block));
	assert_refused(pool, 512 * MIB, NULL);
	block_new(pool, 512 * MIB - GRANULE);
	assert_cuda(cuMemFree(foreign));
	block_new(pool, 512 * MIB);
	pool_finish(pool);
}

static void a_lowered_cap_applies_to_the_cache(void **state)
{
	struct pinned_pool *pool = pool_capped(GIB);

	assert_ok(pinned_free(pool, block_new(pool, 4 * SIZE)));
	pool_cap(pool, SIZE);
	assert_refused(pool, 2 * SIZE, NULL);
	block_new(pool, SIZE);
	assert_cmp(fake_cuda_state().device_bytes[0], ==, SIZE);
	pool_finish(pool);
}

static void hold_finish(void *hold)
{
	fake_cuda_finish(*(uint64_t *)hold);
}

static void memory_that_clears_during_a_release_is_released_too(void **state)
{
	const size_t cap = 96 * MIB;
	struct pinned_pool *pool;
	CUstream stream;
	uint64_t hold;
	void *block;

	fake_cuda_set("FAKE_CUDA_NO_VMM", 1);
	gpu_use(0);
	pool = device_pool(0, "max_wait_ms:0");
	pool_cap(pool, cap);
	stream = stream_new();
	block = block_new(pool, cap / 2);
	hold = fake_cuda_hold(stream);
	assert_ok(pinned_free_async(pool, block, stream));
	/* This refusal puts a fence on the stream. */
	assert_error(pinned_alloc(pool, cap, &block), ENOMEM, NULL);
	assert_ok(pinned_free_idle(pool, block_new(pool, cap / 4)));

	fake_cuda_hook("cuMemFree", hold_finish, &hold);
	assert_ok(pinned_pool_set(pool, "max_wait_ms:10000"));
	block_new(pool, cap);
	fake_cuda_reset();
	pool_finish(pool);
}

struct exchange {
	struct pinned_pool *pool;
	CUstream slow;
	uint64_t hold;
	void *block;
};

/* As other threads might: one's work ends, and another frees as much on a busy stream. */
static void pending_exchange(void *arg)
{
	struct exchange *exchange = arg;

	fake_cuda_hook("cuMemFree", NULL, NULL);
	fake_cuda_finish(exchange->hold);
	sleep_ms(5);
	assert_ok(pinned_free_idle(exchange->pool, block_new(exchange->pool, 2 * MIB)));
	exchange->hold = fake_cuda_hold(exchange->slow);
	assert_ok(pinned_free_async(exchange->pool, exchange->block, exchange->slow));
}

static void so_it_is_when_as_much_becomes_pending(void **state)
{
	struct exchange exchange;
	struct pinned_pool *pool;
	CUstream stream;
	void *block;

	fake_cuda_set("FAKE_CUDA_NO_VMM", 1);
	gpu_use(0);
	pool = device_pool(0, "max_wait_ms:0");
	pool_cap(pool, 96 * MIB);
	stream = stream_new();
	block = block_new(pool, 32 * MIB);
	exchange = (struct exchange){ .pool = pool,
				      .slow = stream_new(),
				      .block = block_new(pool, 32 * MIB),
				      .hold = fake_cuda_hold(stream) };
	assert_ok(pinned_free_async(pool, block, stream));
	assert_error(pinned_alloc(pool, 60 * MIB, &block), ENOMEM, NULL);
	assert_ok(pinned_free_idle(pool, block_new(pool, 16 * MIB)));

	fake_cuda_hook("cuMemFree", pending_exchange, &exchange);
	assert_ok(pinned_pool_set(pool, "max_wait_ms:3000"));
	block_new(pool, 60 * MIB);
	fake_cuda_finish(exchange.hold);
	pool_finish(pool);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_finished_fence_comes_before_growth),
		cmocka_unit_test(growth_comes_before_lending_and_waiting),
		cmocka_unit_test(lending_comes_before_releasing_any_cache),
		cmocka_unit_test(a_deleted_lender_is_not_consulted),
		cmocka_unit_test(a_private_pools_idle_memory_is_taken_back),
		cmocka_unit_test(releasing_comes_before_waiting),
		cmocka_unit_test(waiting_comes_before_the_callback),
		cmocka_unit_test(no_wait_that_could_not_help),
		cmocka_unit_test(the_callback_is_the_last_step),
		cmocka_unit_test(the_error_gives_the_figures),
		cmocka_unit_test(a_full_gpu_is_like_a_cap),
		cmocka_unit_test(a_lowered_cap_applies_to_the_cache),
		cmocka_unit_test(memory_that_clears_during_a_release_is_released_too),
		cmocka_unit_test(so_it_is_when_as_much_becomes_pending),
	};

	GROUP_RUN("oom", tests);
	return groups_finish();
}
