/* SPDX-License-Identifier: MIT */
/* Drawing for the charts. Each has its own background, so it reads on a light or a dark page. */
#ifndef PINNED_CLI_SVG_H
#define PINNED_CLI_SVG_H

#include <stdio.h>

/* Checks that @path could be written, without touching it. Call it before a long run. */
int svg_check(const char *path);

/* Creates the file and draws the background. Errors are in pinned_last_error(). */
int svg_open(FILE **svg, const char *path, int width, int height, const char *title);
int svg_close(FILE *svg, const char *path);

/*
 * Draws any bytes as text. @style is a list of classes: "title", "strong" or
 * "muted", and "middle" or "end". Shapes may be "ours", "peer", "grid" or "mark".
 */
void svg_text(FILE *svg, double x, double y, const char *style, const char *format, ...)
	__attribute__((format(printf, 5, 6)));
void svg_rect(FILE *svg, double x, double y, double width, double height, const char *style);

#endif
