// A trial's predicted step: its memory by phase and kind, and its time by module.

import { byId, colour } from './dom.js';
import { PALETTE, blank, chart } from './figures.js';
import { byteScale, bytes, literally, pathTail, percent, shortTime, timeScale, toldApart } from './format.js';
import { frameOf, timelineOf, whyNoPicture } from './pictures.js';
import { run } from './run.js';
import { widthOf } from './text.js';

/** From the bottom up: what lasts longest first. */
const KINDS = {
  'cuBLAS workspaces': 8,
  weights: 0,
  'optimizer state': 4,
  inputs: 6,
  gradients: 2,
  activations: 1,
  temporaries: 3,
};

const MOST_MODULES = 8;
const NARROW_FIGURE = 440;

/** The spans whose names fit along `room` pixels without touching, the longer spans first. */
function labelled(spans, room) {
  const middle = ({ start, end }) => (room * (start + end)) / 2;
  const collide = (a, b) => Math.abs(middle(a) - middle(b)) < (widthOf(a.phase, 11) + widthOf(b.phase, 11)) / 2 + 6;
  const kept = [];
  for (const span of [...spans].sort((a, b) => b.end - b.start - (a.end - a.start))) {
    if (span.end - span.start > 0.04 && !kept.some((other) => collide(span, other))) kept.push(span);
  }
  return kept.sort((a, b) => a.start - b.start);
}

export function drawModuleTimes(trial) {
  const times = Object.entries(timelineOf(trial)?.seconds_by_module ?? {}).sort(([, a], [, b]) => b - a);
  byId('module-times').hidden = times.length === 0;
  if (times.length === 0) return;
  const sum = (entries) => entries.reduce((total, [, seconds]) => total + seconds, 0);
  const rows = times
    .slice(0, MOST_MODULES)
    .map(([module, seconds]) => [module || 'top level, loss, optimizer', seconds]);
  if (times.length > rows.length) rows.push([`${times.length - rows.length} more`, sum(times.slice(rows.length))]);
  const { divisor, unit } = timeScale(times[0][1]);
  const modules = rows.map(([module]) => module);
  const lengths = rows.map(([, seconds]) => seconds / divisor);
  const bars = {
    name: 'time',
    type: 'bar',
    orientation: 'h',
    x: lengths,
    y: [...rows.keys()],
    text: rows.map(([, seconds]) => percent(seconds / sum(times))),
    textposition: 'outside',
    hovertext: rows.map(([, seconds]) => shortTime(seconds)),
    hoverinfo: 'text',
    marker: { color: colour('accent') },
  };
  const layout = {
    xaxis: { title: `Predicted time (${unit.trim()})`, range: [0, 1.2 * Math.max(...lengths)], fixedrange: true },
    yaxis: {
      tickvals: [...rows.keys()],
      ticktext: toldApart(modules, 28, pathTail).map((module) => `${literally(module)} `),
      range: [rows.length - 0.4, -0.6],
      showgrid: false,
      fixedrange: true,
    },
    uirevision: null,
  };
  const total = timeScale(sum(times));
  const title = `Time by module in a step of trial ${trial.id}`;
  chart('module-times', [bars], layout, {
    title,
    note: `About ${Number(total.amount.toPrecision(2))}${total.unit} in all.`,
    height: 60 + 19 * rows.length,
  });
}

export function drawMemory(trial) {
  const timeline = timelineOf(trial);
  const isFollowedRun = Boolean(timeline?.peak.part);
  const title = `Memory over ${isFollowedRun ? 'the run' : 'a step'} of trial ${trial.id}`;
  if (!timeline) return blank('memory', `No timeline. ${whyNoPicture(trial, frameOf(trial), 'timeline')}`, title);
  const { position, reserved, kinds, phases, peak } = timeline;
  const highest = Math.max(...reserved, trial.measured?.peak_reserved ?? 0);
  const { divisor, unit } = byteScale(highest);
  const series = (name, sizes, style) => ({
    name,
    x: position,
    y: sizes.map((size) => size / divisor),
    mode: 'lines',
    text: sizes.map((size) => `${name} ${bytes(size)}`),
    hoverinfo: 'text',
    ...style,
  });
  const order = [...new Set([...Object.keys(KINDS), ...Object.keys(kinds)])].filter((kind) => kinds[kind]);
  const areas = order.map((kind) =>
    series(kind, kinds[kind], { stackgroup: 'kinds', line: { width: 0 }, fillcolor: PALETTE[KINDS[kind] ?? 5] }),
  );

  const limit = run.limits.peak_reserved;
  const levels = [
    ['limit', limit <= 1.3 * highest && limit, 'bad', 1],
    ['measured', trial.measured?.peak_reserved, 'good', 0],
  ].filter(([, level]) => level);
  const spans = phases
    .map(([phase, start], place) => ({ phase, start, end: phases[place + 1]?.[1] ?? 1 }))
    .filter(({ phase }) => phase !== 'placeholder');
  const width = byId('memory').offsetWidth;
  const isNarrow = width < NARROW_FIGURE; // then the key goes above the chart
  const wide = labelled(spans, width - (isNarrow ? 80 : 240));
  // In a small network the fixed workspaces would squeeze all the rest into a sliver.
  const workspaces = kinds['cuBLAS workspaces']?.[0] ?? 0;
  const floor = workspaces > 0.6 * peak.allocated ? 0.9 * workspaces : 0;
  const ceiling = Math.max(highest, ...levels.map(([, level]) => level));
  const layout = {
    xaxis: {
      range: [0, 1],
      tickvals: wide.map(({ start, end }) => (start + end) / 2),
      ticktext: wide.map(({ phase }) => phase),
      showgrid: false,
      tickangle: 0,
      unifiedhovertitle: { text: ' ' },
    },
    yaxis: { title: unit.trim(), range: [floor / divisor, (ceiling + 0.1 * (ceiling - floor)) / divisor] },
    margin: { l: 56, r: 16, t: 8, b: 28 },
    legend: {
      font: { size: 11 },
      traceorder: 'reversed',
      itemsizing: 'constant',
      ...(isNarrow && { orientation: 'h', x: 0, y: 1, yanchor: 'bottom' }),
    },
    hovermode: 'x unified',
    uirevision: trial.id,
    shapes: [
      ...spans.slice(1).map(({ start }) => ({
        type: 'line',
        x0: start,
        x1: start,
        yref: 'paper',
        y0: 0,
        y1: 1,
        line: { width: 1, color: colour('muted'), dash: 'dot' },
      })),
      ...levels.map(([, level, tone]) => ({
        type: 'line',
        x0: 0,
        x1: 1,
        y0: level / divisor,
        y1: level / divisor,
        line: { width: 1.5, color: colour(tone), dash: 'dash' },
      })),
    ],
    annotations: levels.map(([name, level, tone, x]) => ({
      text: `${name} ${bytes(level)}`,
      x,
      y: level / divisor,
      xanchor: x ? 'right' : 'left',
      yanchor: 'bottom',
      showarrow: false,
      bgcolor: colour('card'),
      yshift: 2,
      font: { size: 11, color: colour(tone) },
    })),
  };
  const top = {
    name: 'peak allocated',
    x: [peak.position],
    y: [peak.allocated / divisor],
    mode: 'markers',
    marker: { size: 7, color: colour('ink') },
    hoverinfo: 'skip',
  };
  const plan = trial.plan
    ? ` Checkpointing brought it down from ${bytes(trial.plan.unplanned_peak_reserved)} reserved, for ${percent(trial.plan.extra_flops)} more work.`
    : '';
  const place = [peak.part ?? peak.phase, peak.module && `in module ${peak.module}`, peak.line && `at ${peak.line}`];
  const note = `Allocated memory peaks at ${bytes(peak.allocated)} in ${place.filter(Boolean).join(', ')}.${plan}`;
  const stacked = Math.max(...position.map((_, at) => order.reduce((sum, kind) => sum + kinds[kind][at], 0)));
  const isApart = peak.allocated - stacked > 0.02 * (ceiling - floor);
  const gap = isApart ? " The allocator's rounding makes that more than the areas add up to." : '';
  chart(
    'memory',
    [...areas, series('reserved', reserved, { line: { color: colour('ink'), width: 1.2, shape: 'hv' } }), top],
    layout,
    { title, note: note + gap, hint: floor ? 'The axis starts above zero.' : '', height: isNarrow ? 390 : 310 },
  );
}
