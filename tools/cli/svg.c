// SPDX-License-Identifier: MIT
#include "svg.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/utf8.h"

static const char style_sheet[] =
	"<style>\n"
	"text{font:13px Helvetica,Arial,sans-serif;fill:#1f2328}\n"
	".title{font-size:16px;font-weight:bold}.strong{font-weight:bold}.muted{fill:#59636e}\n"
	".middle{text-anchor:middle}.end{text-anchor:end}\n"
	".page{fill:#fff;stroke:#d1d9e0}.grid{fill:#d1d9e0}.mark{fill:#1f2328}\n"
	".ours{fill:#2f81f7}.peer{fill:#afb8c1}\n"
	"@media (prefers-color-scheme:dark){\n"
	"text,.mark{fill:#f0f6fc}.muted{fill:#9198a1}\n"
	".page{fill:#0d1117;stroke:#3d444d}.grid{fill:#3d444d}.peer{fill:#656c76}}\n"
	"</style>\n";

static int write_error(const char *path, int code)
{
	return error_set(code, "cannot write %.300s: %s", path, strerror(code));
}

int svg_check(const char *path)
{
	char copy[PATH_MAX];
	struct stat st;

	if (!stat(path, &st) && S_ISDIR(st.st_mode))
		return write_error(path, EISDIR);
	if (!access(path, W_OK))
		return 0;
	if (errno != ENOENT || !*path)
		return write_error(path, errno);
	snprintf(copy, sizeof(copy), "%s", path);
	return access(dirname(copy), W_OK) ? write_error(path, errno) : 0;
}

static void text_escape(FILE *svg, const char *text)
{
	while (*text) {
		uint32_t code = utf8_next(&text);

		/* XML forbids these characters, even escaped. */
		if (code < ' ' || code == 0xfffe || code == 0xffff)
			code = UTF8_REPLACEMENT;
		if (code > '~' || strchr("<>&\"'", (int)code))
			fprintf(svg, "&#%u;", code);
		else
			fputc((int)code, svg);
	}
}

int svg_open(FILE **svg, const char *path, int width, int height, const char *title)
{
	*svg = fopen(path, "we");
	if (!*svg)
		return write_error(path, errno);
	fprintf(*svg,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\">\n<title>",
		width, height, width, height);
	text_escape(*svg, title);
	fprintf(*svg,
		"</title>\n%s<rect class=\"page\" x=\"0.5\" y=\"0.5\" width=\"%d\" height=\"%d\" rx=\"6\"/>\n",
		style_sheet, width - 1, height - 1);
	return 0;
}

int svg_close(FILE *svg, const char *path)
{
	bool failed;

	fputs("</svg>\n", svg);
	failed = ferror(svg);
	if (fclose(svg))
		return write_error(path, errno);
	return failed ? write_error(path, EIO) : 0;
}

void svg_text(FILE *svg, double x, double y, const char *style, const char *format, ...)
{
	char text[512];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(svg, "<text class=\"%s\" x=\"%.1f\" y=\"%.1f\">", style, x, y);
	text_escape(svg, text);
	fputs("</text>\n", svg);
}

void svg_rect(FILE *svg, double x, double y, double width, double height, const char *style)
{
	fprintf(svg, "<rect class=\"%s\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\"/>\n",
		style, x, y, width, height);
}
