// SPDX-License-Identifier: MIT
/* A treap. Priorities are hashed from the nodes' addresses, so no key order unbalances it. */
#include "base/tree.h"

static uint64_t node_priority(const struct tree_node *node)
{
	uint64_t hash = hash_bits((uintptr_t)node, 64);

	return hash_bits(hash ^ (hash >> 32), 64);
}

static bool node_before(const struct tree_node *node, uint64_t major, uint64_t minor)
{
	return node->major < major || (node->major == major && node->minor < minor);
}

void tree_insert(struct tree *tree, struct tree_node *node, uint64_t major, uint64_t minor)
{
	struct tree_node **link = &tree->root, **left = &node->left, **right = &node->right;
	uint64_t priority = node_priority(node);
	struct tree_node *rest;

	node->major = major;
	node->minor = minor;
	while (*link && node_priority(*link) > priority)
		link = node_before(*link, major, minor) ? &(*link)->right : &(*link)->left;

	/* Split the subtree that the node displaces into its two children. */
	for (rest = *link; rest;) {
		if (node_before(rest, major, minor)) {
			*left = rest;
			left = &rest->right;
			rest = rest->right;
		} else {
			*right = rest;
			right = &rest->left;
			rest = rest->left;
		}
	}
	*left = NULL;
	*right = NULL;
	*link = node;
}

void tree_remove(struct tree *tree, struct tree_node *node)
{
	struct tree_node **link = &tree->root, *left = node->left, *right = node->right;

	while (*link != node)
		link = node_before(*link, node->major, node->minor) ? &(*link)->right :
								      &(*link)->left;

	while (left && right) {
		if (node_priority(left) > node_priority(right)) {
			*link = left;
			link = &left->right;
			left = left->right;
		} else {
			*link = right;
			link = &right->left;
			right = right->left;
		}
	}
	*link = left ? left : right;
}

struct tree_node *tree_ceiling(const struct tree *tree, uint64_t major, uint64_t minor)
{
	struct tree_node *best = NULL;

	for (struct tree_node *node = tree->root; node;) {
		if (node_before(node, major, minor)) {
			node = node->right;
		} else {
			best = node;
			node = node->left;
		}
	}
	return best;
}

struct tree_node *tree_floor(const struct tree *tree, uint64_t major, uint64_t minor)
{
	struct tree_node *best = NULL;

	for (struct tree_node *node = tree->root; node;) {
		if (node->major == major && node->minor == minor)
			return node;
		if (node_before(node, major, minor)) {
			best = node;
			node = node->right;
		} else {
			node = node->left;
		}
	}
	return best;
}
