/* SPDX-License-Identifier: MIT */
/* An ordered map from a pair of integers to nodes that lie inside their items. */
#ifndef PINNED_BASE_TREE_H
#define PINNED_BASE_TREE_H

#include "base/util.h"

struct tree_node {
	struct tree_node *child[2];
	uint64_t major, minor;
	struct tree_node *parent;
};

struct tree {
	struct tree_node *root;
};

/* Keys must be unique. */
void tree_insert(struct tree *tree, struct tree_node *node, uint64_t major, uint64_t minor);
/* Spares the search: @before is the node that will come just before @node, or NULL if none will. */
void tree_insert_after(struct tree *tree, struct tree_node *before, struct tree_node *node,
		       uint64_t major, uint64_t minor);
void tree_remove(struct tree *tree, struct tree_node *node);

/* The first node at or after the key, and the last at or before it; NULL if there is none. */
struct tree_node *tree_ceiling(const struct tree *tree, uint64_t major, uint64_t minor);
struct tree_node *tree_floor(const struct tree *tree, uint64_t major, uint64_t minor);

static inline struct tree_node *tree_find(const struct tree *tree, uint64_t major, uint64_t minor)
{
	struct tree_node *node = tree_floor(tree, major, minor);

	return node && node->major == major && node->minor == minor ? node : NULL;
}

/* The first node with @major whose minor is at least @minor. */
static inline struct tree_node *tree_first_with(const struct tree *tree, uint64_t major,
						uint64_t minor)
{
	struct tree_node *node = tree_ceiling(tree, major, minor);

	return node && node->major == major ? node : NULL;
}

static inline void *tree_item_at(struct tree_node *node, size_t offset)
{
	return node ? (char *)node - offset : NULL;
}

#define tree_item(node, type, member) ((type *)tree_item_at(node, offsetof(type, member)))

/* Visits the items whose key has @key as its major, in order. The body may remove @item. */
#define tree_for_each_with(item, tree, member, key)                                               \
	for (uint64_t minor_ = 0;                                                                 \
	     ((item) = tree_item(tree_first_with(tree, key, minor_), typeof(*(item)), member)) && \
	     (minor_ = (item)->member.minor + 1);)

/* Visits all items of a tree whose majors are unique. The body may remove @item. */
#define tree_for_each(item, tree, member)                                                    \
	for (uint64_t major_ = 0;                                                            \
	     ((item) = tree_item(tree_ceiling(tree, major_, 0), typeof(*(item)), member)) && \
	     (major_ = (item)->member.major + 1);)

#endif
