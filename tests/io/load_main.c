// SPDX-License-Identifier: MIT
/* `pinned load` on its own, to be linked with another build of the loader. */
#include "cli/cli.h"

int main(int argc, char **argv)
{
	return cmd_load(argc, argv);
}
