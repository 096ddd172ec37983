// SPDX-License-Identifier: MIT
/*
 * Opens an allocation log. The xz, gzip and zstd programs unpack it, rather than libarchive,
 * because `pip install` builds this command on hosts that have only a C compiler and make.
 */
#include "trace_file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"

/*
 * The program that unpacks @fd, or NULL if none is needed. We cannot peek at a pipe's first bytes,
 * so a pipe is taken to be plain text.
 */
static const char *unpacker_find(int fd)
{
	char magic[4];

	if (pread(fd, magic, sizeof(magic), 0) != sizeof(magic))
		return NULL;
	if (!memcmp(magic, "\3757zX", 4))
		return "xz";
	if (!memcmp(magic, "\x28\xb5\x2f\xfd", 4))
		return "zstd";
	return memcmp(magic, "\x1f\x8b", 2) ? NULL : "gzip";
}

static int unpacker_start(const char *program, int in, int out, pid_t *child)
{
	char *argv[] = { (char *)program, "-dc", NULL };
	posix_spawn_file_actions_t actions;
	int err = posix_spawn_file_actions_init(&actions);

	if (!err) {
		err = posix_spawn_file_actions_adddup2(&actions, in, STDIN_FILENO);
		if (!err)
			err = posix_spawn_file_actions_adddup2(&actions, out, STDOUT_FILENO);
		if (!err)
			err = posix_spawnp(child, program, &actions, NULL, argv, environ);
		posix_spawn_file_actions_destroy(&actions);
	}
	if (err)
		return error_set(err, "the file is compressed, and %s cannot be run: %s", program,
				 strerror(err));
	return 0;
}

/* Closes @fd. */
static int descriptor_parse(int fd, struct trace *trace)
{
	FILE *in = fdopen(fd, "r");
	int err = in ? trace_parse(in, trace) : error_errno("fdopen");

	if (in)
		fclose(in);
	else
		close(fd);
	return err;
}

static int packed_parse(const char *program, int fd, struct trace *trace)
{
	int ends[2], status, err;
	pid_t child = -1;

	if (pipe2(ends, O_CLOEXEC))
		return error_errno("pipe");
	/* An inherited SIG_IGN would hide the child's status. */
	signal(SIGCHLD, SIG_DFL);
	err = unpacker_start(program, fd, ends[1], &child);
	close(ends[1]);
	if (err) {
		close(ends[0]);
		return err;
	}
	err = descriptor_parse(ends[0], trace);
	/* After a bad row the child dies of SIGPIPE. Report the row then, not the child. */
	if (waitpid(child, &status, 0) == child && (!status || (err && WIFSIGNALED(status))))
		return err;
	trace_free(trace);
	return error_set(EIO, "%s could not unpack the file", program);
}

int trace_load(const char *path, struct trace *trace)
{
	int fd = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) :
				     fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
	const char *program;
	int err;

	*trace = (struct trace){ 0 };
	if (fd < 0)
		return error_errno("opening");
	program = unpacker_find(fd);
	if (!program)
		return descriptor_parse(fd, trace);
	err = packed_parse(program, fd, trace);
	close(fd);
	return err;
}

const char *trace_name(const char *path)
{
	return strcmp(path, "-") ? path : "standard input";
}

bool trace_is_file(const char *path, const char *other_path)
{
	struct stat trace, other;

	if (strcmp(path, "-") ? stat(path, &trace) : fstat(STDIN_FILENO, &trace))
		return false;
	return !stat(other_path, &other) && S_ISREG(other.st_mode) &&
	       other.st_dev == trace.st_dev && other.st_ino == trace.st_ino;
}
