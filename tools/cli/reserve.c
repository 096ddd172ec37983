// SPDX-License-Identifier: MIT
/* `pinned reserve`: resizes the kernel module's reserve. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/util.h"
#include "cli.h"
#include "module.h"
#include "pinned_uapi.h"

static const char help[] =
	"Usage: pinned reserve SIZE [--node N] [--json]\n"
	"Set the kernel module's reserve to SIZE, such as 4G, on each NUMA node.\n\n"
	"  --node N  change only this node\n"
	"  --json    print the result as one JSON object\n\n"
	"Needs root, and lasts until the next boot; /etc/modprobe.d/pinned.conf has the size\n"
	"at boot. SIZE is rounded up to 2 MiB. Pages that programs hold leave the reserve only\n"
	"when they are given back. If too little memory is free, the reserve keeps what it\n"
	"got, and the exit status is 1.\n";

static int size_write(int id, size_t size)
{
	char path[64];
	int fd, err;

	snprintf(path, sizeof(path), MODULE_SYSFS "/node%d/reserved_bytes", id);
	fd = open(path, O_WRONLY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	err = dprintf(fd, "%zu\n", size) < 0 ? -errno : 0;
	close(fd);
	return err;
}

static int node_resize(struct module_node *node, size_t size)
{
	const uint64_t *bytes = node->bytes;
	int err = size_write(node->id, size);

	module_node_read(node->id, node);
	switch (-err) {
	case 0:
		if (bytes[MODULE_RESERVED] > bytes[MODULE_TARGET])
			cli_note("node %d: %s more will be freed as it is given back", node->id,
				 SIZE_TEXT(bytes[MODULE_RESERVED] - bytes[MODULE_TARGET]));
		return CLI_OK;
	case ENOMEM:
		return cli_fail("node %d: got only %s of %s: its memory is in use or fragmented; "
				"reserve at boot instead, in /etc/modprobe.d/pinned.conf",
				node->id, SIZE_TEXT(bytes[MODULE_RESERVED]), SIZE_TEXT(size));
	case EACCES:
	case EPERM:
	case EROFS:
		return cli_fail("node %d: %s; run this as root, outside any container", node->id,
				strerror(-err));
	default:
		return cli_fail("node %d: cannot reserve %s: %s", node->id, SIZE_TEXT(size),
				strerror(-err));
	}
}

/* @only is a node, or -1 for all. */
static int nodes_resize(long only, size_t size)
{
	static struct module_nodes nodes;
	int status = CLI_OK;
	struct json json;

	module_nodes_read(&nodes);
	if (!nodes.count)
		return cli_fail(MODULE_ABSENT);
	if (only >= 0) {
		if (!module_node_read(only, &nodes.at[0]))
			return cli_fail("there is no node %ld with memory; see 'pinned status'",
					only);
		nodes.count = 1;
	}

	for (size_t i = 0; i < nodes.count; i++) {
		if (node_resize(&nodes.at[i], size))
			status = CLI_FAILED;
	}
	if (cli_json) {
		json_begin(&json, stdout);
		module_nodes_json(&json, &nodes);
		json_end(&json);
	} else {
		module_nodes_print(&nodes);
	}
	return status;
}

int cmd_reserve(int argc, char **argv)
{
	static const struct option options[] = {
		{ "node", required_argument, NULL, 'n' },
		CLI_OPTIONS_END,
	};
	long node = -1;
	size_t size;

	while (cli_option(argc, argv, options, help) != -1)
		node = cli_integer("--node", optarg, 0, MODULE_MAX_NODES - 1);
	if (argc - optind != 1)
		return cli_usage("reserve takes one size, such as 4G");

	size = cli_size("SIZE", argv[optind]);
	/* Catch "4" typed for "4G": freed huge pages may not come back before a reboot. */
	if (size && size < PINNED_PAGE_SIZE && !strpbrk(argv[optind], "kKmMgGtT"))
		return cli_usage("'%s' is less than one page: add a unit, as in 4G", argv[optind]);
	return nodes_resize(node, size ? MAX(size, PINNED_PAGE_SIZE) : 0);
}
