/* SPDX-License-Identifier: MIT */
/* An ordered map from a pair of integers to nodes that lie inside their items. */
#ifndef PINNED_BASE_TREE_H
#define PINNED_BASE_TREE_H

#include "base/util.h"

struct tree_node {
	struct tree_node *left, *right;
	uint64_t major, minor;
};

struct tree {
	struct tree_node *root;
};

/* Keys must be unique. */
void tree_insert(struct tree *tree, struct tree_node *node, uint64_t major, uint64_t minor);
void tree_remove(struct tree *tree, struct tree_node *node);

/* The first node at or after the key, and the last at or before it; NULL if there is none. */
struct tree_node *tree_ceiling(const struct tree *tree, uint64_t major, uint64_t minor);
struct tree_node *tree_floor(const struct tree *tree, uint64_t major, uint64_t minor);

static inline void *tree_item_at(struct tree_node *node, size_t offset)
{
	return node ? (char *)node - offset : NULL;
}

#define tree_item(node, type, member) ((type *)tree_item_at(node, offsetof(type, member)))

#endif
