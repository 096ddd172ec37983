// SPDX-License-Identifier: MIT
#include "replay_chart.h"

#include "base/size.h"
#include "base/util.h"
#include "svg.h"

enum {
	LEFT = 84,
	TOP = 84,
	PLOT_WIDTH = REPLAY_STEPS,
	PLOT_HEIGHT = 260,
	BOTTOM = TOP + PLOT_HEIGHT,
	MAX_TICKS = 6,
};

/* Finds the peak of live memory within each step, so that the chart loses no spike. */
static void live_find(const struct trace *trace, uint64_t *live)
{
	uint64_t bytes = 0;
	size_t next = 0;

	for (size_t step = 0; step < replay_steps(trace); step++) {
		live[step] = 0;
		for (; next < replay_step_end(trace, step); next++) {
			const struct trace_event *event = &trace->events[next];

			bytes = event->is_free ? bytes - event->size : bytes + event->size;
			live[step] = MAX(live[step], bytes);
		}
	}
}

static double height_of(uint64_t bytes, uint64_t top)
{
	return BOTTOM - PLOT_HEIGHT * (double)bytes / (double)top;
}

static void area_draw(FILE *svg, const uint64_t *bytes, size_t steps, uint64_t top,
		      const char *style)
{
	fprintf(svg, "<path class=\"%s\" d=\"M%d %d", style, LEFT, BOTTOM);
	for (size_t step = 0; step < steps; step++)
		fprintf(svg, "V%.1fH%.1f", height_of(bytes[step], top),
			LEFT + PLOT_WIDTH * (double)(step + 1) / (double)steps);
	fprintf(svg, "V%dZ\"/>\n", BOTTOM);
}

/* Returns the value at the top of the plot. */
static uint64_t axes_draw(FILE *svg, uint64_t peak, size_t calls)
{
	uint64_t tick = KIB, top;

	while (tick * MAX_TICKS < peak)
		tick *= 2;
	top = MAX(round_up(peak, tick), tick);
	for (uint64_t bytes = 0; bytes <= top; bytes += tick) {
		svg_rect(svg, LEFT, height_of(bytes, top), PLOT_WIDTH, 1, "grid");
		svg_text(svg, LEFT - 8, height_of(bytes, top) + 4, "muted end", "%s",
			 bytes ? SIZE_TEXT(bytes) : "0");
	}
	svg_text(svg, LEFT, BOTTOM + 20, "muted", "0");
	svg_text(svg, LEFT + PLOT_WIDTH / 2.0, BOTTOM + 20, "muted middle",
		 "allocations and frees");
	svg_text(svg, LEFT + PLOT_WIDTH, BOTTOM + 20, "muted end", "%zu", calls);
	return top;
}

static void legend_draw(FILE *svg, int x, const char *style, const char *what, uint64_t peak)
{
	svg_rect(svg, x, 49, 12, 12, style);
	svg_text(svg, x + 18, 60, "", "%s, peak %s", what, SIZE_TEXT(peak));
}

int replay_chart_write(const char *path, const char *name, const struct trace *trace,
		       const uint64_t *reserved)
{
	size_t steps = replay_steps(trace);
	uint64_t live[REPLAY_STEPS] = { 0 }, peak = 0, top;
	FILE *svg;
	int err = svg_open(&svg, path, LEFT + PLOT_WIDTH + 24, BOTTOM + 38,
			   "Reserved against live memory");

	if (err)
		return err;
	live_find(trace, live);
	for (size_t step = 0; step < steps; step++)
		peak = MAX(peak, reserved[step]);
	svg_text(svg, 20, 32, "title", "Reserved against live memory: %.56s", name);
	legend_draw(svg, LEFT, "peer", "Reserved", peak);
	legend_draw(svg, LEFT + 220, "ours", "Live", trace->peak_bytes);
	top = axes_draw(svg, MAX(peak, trace->peak_bytes), trace->count);
	area_draw(svg, reserved, steps, top, "peer");
	area_draw(svg, live, steps, top, "ours");
	return svg_close(svg, path);
}
