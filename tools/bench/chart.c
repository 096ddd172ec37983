// SPDX-License-Identifier: MIT
/* The benchmark's chart: a panel of bars for each charted metric, two abreast. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "cli/svg.h"
#include "metric.h"

enum {
	MARGIN = 20,
	HEADER_HEIGHT = 70,
	PANEL_WIDTH = 430,
	LABEL_WIDTH = 190,
	BAR_WIDTH = 160,
	BAR_HEIGHT = 14,
	ROW_HEIGHT = 21,
	TITLE_HEIGHT = 26,
	PANEL_GAP = 18,
	MAX_PANELS = 8,
};

static int bars_count(const struct metric *metric)
{
	int count = 0;

	for (size_t i = 0; i < metric->row_count; i++)
		count += !isnan(row_summary(&metric->rows[i]).median);
	return count;
}

static void panel_draw(FILE *svg, const struct metric *metric, int x, int y)
{
	double top = 0;

	for (size_t i = 0; i < metric->row_count; i++)
		top = fmax(top, row_summary(&metric->rows[i]).max);
	svg_text(svg, x, y + 16, "strong", "%.60s", metric->title);
	x += LABEL_WIDTH;
	y += TITLE_HEIGHT;
	for (size_t i = 0; i < metric->row_count; i++) {
		const struct row *row = &metric->rows[i];
		struct summary summary = row_summary(row);
		bool ours = !strncmp(row->name, "libpinned", strlen("libpinned"));
		double scale = top > 0 ? BAR_WIDTH / top : 0;

		if (isnan(summary.median))
			continue;
		svg_text(svg, x - 8, y + 12, ours ? "end" : "muted end", "%s", row->name);
		svg_rect(svg, x, y, fmax(summary.median * scale, 1.5), BAR_HEIGHT,
			 ours ? "ours" : "peer");
		svg_rect(svg, x + summary.min * scale, y + BAR_HEIGHT / 2.0 - 0.5,
			 (summary.max - summary.min) * scale, 1, "mark");
		svg_text(svg, x + summary.max * scale + 6, y + 12, ours ? "strong" : "", "%s",
			 value_format(summary.median, metric->unit).text);
		y += ROW_HEIGHT;
	}
}

int chart_write(const char *path, const struct metric *metrics, const char *machine)
{
	const struct metric *panels[MAX_PANELS];
	int tops[MAX_PANELS], count = 0, bottom = HEADER_HEIGHT, err;
	FILE *svg;

	for (const struct metric *metric = metrics; metric; metric = metric->next) {
		int bars = bars_count(metric);

		if (!metric->charted || !bars || count == MAX_PANELS)
			continue;
		panels[count] = metric;
		tops[count] = count % 2 ? tops[count - 1] : bottom;
		bottom = MAX(bottom, tops[count] + TITLE_HEIGHT + bars * ROW_HEIGHT + PANEL_GAP);
		count++;
	}
	err = svg_open(&svg, path, 2 * (MARGIN + PANEL_WIDTH), bottom,
		       "libpinned beside its peers");
	if (err)
		return err;
	svg_text(svg, MARGIN, 32, "title", "libpinned beside its peers");
	svg_text(svg, MARGIN, 52, "muted", "%s. Bars are medians; lines span all runs.", machine);
	for (int i = 0; i < count; i++)
		panel_draw(svg, panels[i], MARGIN + i % 2 * PANEL_WIDTH, tops[i]);
	return svg_close(svg, path);
}
