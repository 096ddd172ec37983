// SPDX-License-Identifier: MIT
/*
 * A treap. Priorities are hashed from the nodes' addresses, so no key order unbalances it. Nodes
 * know their parents, so removing one, or adding one after a known node, takes constant time on
 * average.
 */
#include "base/tree.h"

enum {
	LEFT,
	RIGHT
};

static uint64_t node_priority(const struct tree_node *node)
{
	uint64_t hash = hash_bits((uintptr_t)node, 64);

	return hash_bits(hash ^ (hash >> 32), 64);
}

static bool node_before(const struct tree_node *node, uint64_t major, uint64_t minor)
{
	return node->major < major || (node->major == major && node->minor < minor);
}

static struct tree_node **link_to(struct tree *tree, const struct tree_node *node)
{
	struct tree_node *parent = node->parent;

	return parent ? &parent->child[parent->child[RIGHT] == node] : &tree->root;
}

/* Makes @node take its parent's place, with that parent as its child. */
static void node_rotate_up(struct tree *tree, struct tree_node *node)
{
	struct tree_node *parent = node->parent;
	int side = parent->child[RIGHT] == node;
	struct tree_node *between = node->child[!side];

	*link_to(tree, parent) = node;
	node->parent = parent->parent;
	node->child[!side] = parent;
	parent->parent = node;
	parent->child[side] = between;
	if (between)
		between->parent = parent;
}

/* Adds @node to the subtree at @link, a child of @parent, in which its key must belong. */
static void subtree_insert(struct tree *tree, struct tree_node *parent, struct tree_node **link,
			   struct tree_node *node, uint64_t major, uint64_t minor)
{
	uint64_t priority = node_priority(node);

	while (*link) {
		parent = *link;
		if (node_before(parent, major, minor))
			link = &parent->child[RIGHT];
		else
			link = &parent->child[LEFT];
	}
	*node = (struct tree_node){ .major = major, .minor = minor, .parent = parent };
	*link = node;
	while (node->parent && node_priority(node->parent) < priority)
		node_rotate_up(tree, node);
}

void tree_insert(struct tree *tree, struct tree_node *node, uint64_t major, uint64_t minor)
{
	subtree_insert(tree, NULL, &tree->root, node, major, minor);
}

void tree_insert_after(struct tree *tree, struct tree_node *before, struct tree_node *node,
		       uint64_t major, uint64_t minor)
{
	subtree_insert(tree, before, before ? &before->child[RIGHT] : &tree->root, node, major,
		       minor);
}

void tree_remove(struct tree *tree, struct tree_node *node)
{
	struct tree_node **child = node->child, *heir;

	while (child[LEFT] && child[RIGHT])
		node_rotate_up(tree,
			       child[node_priority(child[RIGHT]) > node_priority(child[LEFT])]);
	heir = child[LEFT] ?: child[RIGHT];
	*link_to(tree, node) = heir;
	if (heir)
		heir->parent = node->parent;
}

struct tree_node *tree_ceiling(const struct tree *tree, uint64_t major, uint64_t minor)
{
	struct tree_node *best = NULL;

	for (struct tree_node *node = tree->root; node;) {
		if (node_before(node, major, minor)) {
			node = node->child[RIGHT];
		} else {
			best = node;
			node = node->child[LEFT];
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
			node = node->child[RIGHT];
		} else {
			node = node->child[LEFT];
		}
	}
	return best;
}
