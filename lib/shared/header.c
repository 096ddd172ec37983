// SPDX-License-Identifier: MIT
#include "shared/header.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings.h"
#include "base/utf8.h"
#include "shared/lock.h"

#define HEADER_MAGIC "PINNEDRG"
#define HEADER_VERSION 1
#define LABEL_PATIENCE_MS 5000

_Static_assert(offsetof(struct header, label_changes) == 40 &&
		       offsetof(struct header, labels) == 64 && sizeof(struct header) == 576,
	       "the stored format must not change");

static struct header *first_page_map(const struct store *store)
{
	return mmap(NULL, store_grain(store->kind), PROT_READ | PROT_WRITE,
		    MAP_SHARED | MAP_NORESERVE, store->fd, 0);
}

void header_unmap(struct header *header, const struct store *store)
{
	if (header)
		munmap(header, store_grain(store->kind));
}

/*
 * Only tmpfs supports write(). The other kinds of file are written through a mapping, which cannot
 * raise SIGBUS because their pages are already reserved.
 */
int header_write(const struct store *store, struct layout *layout)
{
	struct header *header;

	memcpy(layout->magic, HEADER_MAGIC, sizeof(layout->magic));
	layout->version = HEADER_VERSION;
	layout->data_offset = store_grain(store->kind);
	if (store->kind == STORE_SHMEM)
		return pwrite(store->fd, layout, sizeof(*layout), 0) < 0 ?
			       error_errno("writing the region's header") :
			       0;
	header = first_page_map(store);
	if (header == MAP_FAILED)
		return error_errno("mmap");
	header->layout = *layout;
	header_unmap(header, store);
	return 0;
}

static int layout_check(const struct layout *layout, const struct store *store, const char *name)
{
	size_t grain = store_grain(store->kind);
	bool ours = !memcmp(layout->magic, HEADER_MAGIC, sizeof(layout->magic));

	if (ours && layout->version > HEADER_VERSION)
		return error_set(
			EPROTONOSUPPORT,
			"region \"%s\" has format version %u, and libpinned %s reads up to %d; upgrade it",
			name, layout->version, PINNED_VERSION, HEADER_VERSION);
	if (ours && layout->version && layout->data_offset && layout->data_offset % grain == 0 &&
	    layout->data_offset < store->size && layout->size && layout->size < store->size &&
	    layout->data_offset + round_up(layout->size, grain) == store->size &&
	    layout->record <= layout->size && layout->node >= HEADER_NODE_INTERLEAVE &&
	    layout->node < SETTINGS_NODES_MAX)
		return 0;
	return error_set(EBADMSG, "\"%s\" %s; remove it with `pinned region remove %s`", name,
			 ours ? "is a damaged region" : "is not a region", name);
}

/*
 * The file may not be a region, and reading a hole through the mapping could raise SIGBUS, so
 * pread() is used. A lease does not support that, but has no holes.
 */
int header_map(const struct store *store, const char *name, struct layout *layout,
	       struct header **header)
{
	struct header *page = first_page_map(store);
	int err = 0;

	if (page == MAP_FAILED)
		return error_errno("mmap");
	*layout = (struct layout){ 0 };
	if (store->kind == STORE_KMOD)
		*layout = page->layout;
	else if (pread(store->fd, layout, sizeof(*layout), 0) < 0)
		err = error_errno("reading the region's header");
	err = err ?: layout_check(layout, store, name);
	if (err)
		header_unmap(page, store);
	else
		*header = page;
	return err;
}

/* The first byte that is not text, or NULL. */
static const char *label_flaw(const char *label)
{
	for (const char *next = label; *next;) {
		const char *at = next;
		uint32_t code = utf8_next(&next);

		if (code < ' ' || (code >= 0x7f && code < 0xa0) ||
		    (code == UTF8_REPLACEMENT && next == at + 1))
			return at;
	}
	return NULL;
}

/*
 * A writer fills the other label and then raises the counter. So if the counter is unchanged after
 * we have copied the current label, no writer has touched it.
 */
void label_read(struct header *header, char label[PINNED_LABEL_MAX + 1])
{
	uint64_t changes;

	do {
		changes = header->label_changes;
		for (size_t i = 0; i < PINNED_LABEL_MAX; i++)
			label[i] = header->labels[changes % 2][i];
	} while (changes != header->label_changes);
	label[PINNED_LABEL_MAX] = '\0';
	if (label_flaw(label))
		label[0] = '\0';
}

static int label_check(const char *label)
{
	const char *flaw;

	if (strnlen(label, PINNED_LABEL_MAX + 1) > PINNED_LABEL_MAX)
		return error_set(EINVAL, "a label has at most %d bytes", PINNED_LABEL_MAX);
	flaw = label_flaw(label);
	if (!flaw)
		return 0;
	return error_set(
		EINVAL, "a label is UTF-8 with no control characters, but has 0x%02x at offset %td",
		(unsigned char)*flaw, flaw - label);
}

/*
 * A lock between this process's threads, which holds the process id while one of them writes.
 * Unlike a mutex it cannot be inherited locked, since a forked child has another id.
 */
static _Atomic pid_t label_writer;

int label_write(struct header *header, int fd, const char *label)
{
	size_t length = strnlen(label, PINNED_LABEL_MAX);
	int err = label_check(label);
	pid_t self = getpid();

	if (err)
		return err;
	while (atomic_exchange(&label_writer, self) == self)
		sleep_ns(50 * NS_PER_US);
	if (range_lock(fd, 0, sizeof(*header), LABEL_PATIENCE_MS)) {
		uint64_t next = header->label_changes + 1;

		for (size_t i = 0; i <= PINNED_LABEL_MAX; i++)
			header->labels[next % 2][i] = label[MIN(i, length)];
		header->label_changes = next;
		range_unlock(fd, 0, sizeof(*header));
	} else {
		err = error_set(
			EBUSY,
			"another process has been setting the label for %d s; is it stopped?",
			LABEL_PATIENCE_MS / 1000);
	}
	label_writer = 0;
	return err;
}
