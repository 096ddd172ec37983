// SPDX-License-Identifier: MIT
#include "harness.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#define EXIT_SKIPPED 77
#define TEST_SECONDS 400

static unsigned int passed, failed, skipped;
static char running[160];

static int test_run_here(const struct CMUnitTest *test)
{
	/* cmocka's usual longjmp is lost on any thread but the test's first. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	return _cmocka_run_group_tests(running, test, 1, NULL, NULL);
}

static pid_t fork_bound(void)
{
	pid_t child;

	fflush(NULL);
	child = fork();
	require(child >= 0, "fork: %s", strerror(errno));
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		/* cmocka's handler would carry on with the parent's test. */
		signal(SIGSEGV, SIG_DFL);
		signal(SIGBUS, SIG_DFL);
	}
	return child;
}

int child_status(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) < 0)
		require(errno == EINTR, "waitpid: %s", strerror(errno));
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int test_run_forked(const struct CMUnitTest *test)
{
	pid_t child = fork_bound();

	if (!child) {
		alarm(TEST_SECONDS);
		exit(test_run_here(test));
	}
	return child_status(child);
}

void group_run(const char *group, const struct CMUnitTest *tests, size_t count)
{
	const char *filter = getenv("TEST_FILTER");

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (const struct CMUnitTest *test = tests; test < tests + count; test++) {
		int status;

		snprintf(running, sizeof(running), "%s/%s", group, test->name);
		if (filter && !strstr(running, filter))
			continue;
		status = getenv("TEST_NO_FORK") ? test_run_here(test) : test_run_forked(test);
		if (!status) {
			passed++;
		} else if (status == EXIT_SKIPPED) {
			skipped++;
		} else {
			printf("failed: %s (status %d%s)\n", running, status,
			       status == 128 + SIGALRM ? ", timed out" : "");
			failed++;
		}
	}
}

int groups_finish(void)
{
	printf("%s: %u passed, %u failed, %u skipped\n", program_invocation_short_name, passed,
	       failed, skipped);
	return !!failed;
}

void test_skip(const char *why)
{
	printf("skipped: %s: %s\n", running, why);
	fflush(NULL);
	_exit(EXIT_SKIPPED);
}

void test_fail(const char *file, int line, const char *format, ...)
{
	va_list args;

	fflush(NULL);
	fprintf(stderr, "%s:%d: ", file, line);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	abort();
}

void result_check(int result, int expected, const char *text, const char *call, const char *file,
		  int line)
{
	if (result != expected)
		test_fail(file, line, "%s gave %d, not %d. Last error: %s", call, result, expected,
			  pinned_last_error());
	if (text && !strcasestr(pinned_last_error(), text))
		test_fail(file, line, "%s does not mention \"%s\": %s", call, text,
			  pinned_last_error());
}

size_t scaled(size_t full)
{
	return SANITIZED || getenv("TEST_SMALL") ? full / 16 : full;
}

uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / NS_PER_MS;
}

void sleep_ms(unsigned int ms)
{
	usleep(ms * 1000);
}

struct runner {
	pthread_t thread;
	unsigned int index;
	void (*fn)(unsigned int index, void *arg);
	void *arg;
};

static void *runner_main(void *arg)
{
	struct runner *runner = arg;

	runner->fn(runner->index, runner->arg);
	return NULL;
}

void threads_run(unsigned int count, void (*fn)(unsigned int index, void *arg), void *arg)
{
	struct runner runners[1024];

	assert_cmp(count, <=, ARRAY_SIZE(runners));
	for (unsigned int i = 0; i < count; i++) {
		runners[i] = (struct runner){ .index = i, .fn = fn, .arg = arg };
		assert_that(!pthread_create(&runners[i].thread, NULL, runner_main, &runners[i]));
	}
	for (unsigned int i = 0; i < count; i++)
		pthread_join(runners[i].thread, NULL);
}

pid_t child_start(void (*fn)(void *arg), void *arg)
{
	pid_t child = fork_bound();

	if (!child) {
		alarm(TEST_SECONDS / 3);
		fn(arg);
		_exit(0);
	}
	return child;
}

void child_join(pid_t child)
{
	assert_cmp(child_status(child), ==, 0);
}
