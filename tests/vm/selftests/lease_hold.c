// SPDX-License-Identifier: MIT
/* Usage: lease_hold UID MIB NODE NAME. Leaves a process with two such leases; prints its id. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "guest.h"

int main(int argc, char **argv)
{
	int ready[2];
	char byte;
	pid_t pid;

	if (argc != 5 || pipe(ready))
		return 2;
	pid = fork();
	if (pid) {
		close(ready[1]);
		printf("%d\n", pid);
		return read(ready[0], &byte, 1) != 1;
	}

	close(STDOUT_FILENO);
	if (user_become(atoi(argv[1]), true) || prctl(PR_SET_NAME, argv[4]))
		return 1;
	for (int i = 0; i < 2; i++) {
		if (lease_create(atol(argv[2]) * MB, atoi(argv[3])) < 0)
			return 1;
	}
	return write(ready[1], "", 1) != 1 || pause();
}
