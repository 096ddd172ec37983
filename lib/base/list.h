/* SPDX-License-Identifier: MIT */
/* Circular doubly linked lists whose links lie inside their items. */
#ifndef PINNED_BASE_LIST_H
#define PINNED_BASE_LIST_H

#include "base/util.h"

struct list {
	struct list *prev, *next;
};

static inline void list_init(struct list *head)
{
	head->prev = head;
	head->next = head;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

static inline void list_add_after(struct list *at, struct list *link)
{
	link->prev = at;
	link->next = at->next;
	at->next->prev = link;
	at->next = link;
}

static inline void list_add_tail(struct list *head, struct list *link)
{
	list_add_after(head->prev, link);
}

static inline void list_del(struct list *link)
{
	link->prev->next = link->next;
	link->next->prev = link->prev;
	list_init(link);
}

static inline void *list_item(const struct list *head, struct list *link, size_t offset)
{
	char *item = (char *)link - offset;

	/* For the static analyser, which otherwise takes the links of a list for NULL. */
	if (!item)
		__builtin_unreachable();
	return link == head ? NULL : item;
}

/* These yield NULL at the end of the list. */
#define list_first(head, type, member) \
	((type *)list_item(head, (head)->next, offsetof(type, member)))
#define list_last(head, type, member) \
	((type *)list_item(head, (head)->prev, offsetof(type, member)))
#define list_next(head, item, member) \
	((typeof(item))list_item(head, (item)->member.next, offsetof(typeof(*(item)), member)))
#define list_prev(head, item, member) \
	((typeof(item))list_item(head, (item)->member.prev, offsetof(typeof(*(item)), member)))

#define list_for_each(item, head, member)                                \
	for ((item) = list_first(head, typeof(*(item)), member); (item); \
	     (item) = list_next(head, item, member))

/* The body may remove @item, but no other. */
#define list_for_each_safe(item, after, head, member)            \
	for ((item) = list_first(head, typeof(*(item)), member); \
	     (item) && ((after) = list_next(head, item, member), true); (item) = (after))

#endif
