// SPDX-License-Identifier: MIT
/* The sentence that tells the caller why a batch took the paths that it did. */
#include <stdarg.h>
#include <stdio.h>

#include "io/io.h"

/* Each note makes a new string, because a caller may still be reading the old one. */
void io_batch_note(struct pinned_io *io, enum io_note note, const char *format, ...)
{
	char text[ERROR_MAX];
	char *reason;
	va_list args;

	va_start(args, format);
	/* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses va_start() */
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	io_lock(io->engine);
	if (!io->reasons[note] &&
	    asprintf(&reason, "%s%s%s", io->reason, *io->reason ? "; " : "", text) >= 0) {
		io->reasons[note] = reason;
		io->reason = reason;
	}
	io_unlock(io->engine);
}

/*
 * Logs the fallbacks that this pool has not logged before. Workers must not call this, since the
 * user's log callback could block them.
 */
void io_batch_log(struct pinned_io *io)
{
	struct io_engine *engine = io->engine;
	char text[2 * ERROR_MAX] = "";
	unsigned int before;

	io_lock(engine);
	before = engine->logged;
	for (int note = IO_NOTE_NO_DIRECT; note < IO_NOTES; note++) {
		if (io->reasons[note])
			engine->logged |= 1U << note;
	}
	if (engine->logged != before)
		snprintf(text, sizeof(text), "file transfer: %s", io->reason);
	io_unlock(engine);
	if (*text)
		log_message(PINNED_LOG_INFO, text);
}
