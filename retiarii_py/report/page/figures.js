// A figure is a caption, a canvas that holds a chart or a diagram, a note, and buttons that save it.

import { ask, button, byId, colour, html } from './dom.js';
import { decimal, literally, tail, toldApart } from './format.js';
import { hoverText, metricAt, run, trialOf } from './run.js';
import { saveFigure, titleOf } from './saving.js';
import { FONT } from './text.js';

export const PALETTE = [
  '#3f83d6',
  '#e8923a',
  '#3aa67b',
  '#c964a6',
  '#8f7ee0',
  '#c9b234',
  '#4db6cf',
  '#d9605a',
  '#8d99a866',
];

export const STATUS_COLOURS = {
  succeeded: 'accent',
  pruned: 'faint',
  paused: 'wait',
  failed: 'bad',
  rejected: 'faint',
  running: 'good',
  unfinished: 'faint',
};

const MOST_DOTS = 500;

/**
 * The figure's canvas, set up for a `kind` of content: 'chart', 'diagram' or 'blank'. The `note` is saved with the
 * figure, and the `hint` is only for the screen.
 */
export function canvasOf(id, kind, { title, note = '', hint = '' } = {}) {
  const figure = byId(id);
  if (!figure.querySelector('.canvas')) {
    const saves = ['svg', 'png'].map((format) =>
      button(format.toUpperCase(), () => saveFigure(id, format, run.name), {
        class: 'quiet',
        title: `Save this figure as ${format.toUpperCase()}`,
      }),
    );
    figure.querySelector('figcaption').append(html('span', { class: 'save' }, saves));
    figure.append(html('div', { class: 'canvas' }), html('p', { class: 'note' }));
  }
  if (title) figure.querySelector('h3').textContent = title;
  figure.querySelector('.note').textContent = `${note} ${hint}`.trim();
  figure.querySelector('.note').dataset.lasting = note;
  figure.classList.toggle('blank', kind === 'blank');
  figure.hidden = false;
  const canvas = figure.querySelector('.canvas');
  canvas.classList.toggle('diagram', kind === 'diagram');
  canvas.role = kind === 'chart' ? 'img' : 'group';
  canvas.ariaLabel = titleOf(figure);
  return canvas;
}

/** Says why there is nothing to draw. */
export const blank = (id, note, title) => canvasOf(id, 'blank', { note, title });

/** Draws with Plotly. Clicks on trials replay them. */
export function chart(id, traces, layout, { height = 270, onclick = replayPoint, ...captions } = {}) {
  const canvas = canvasOf(id, 'chart', captions);
  canvas.style.height = `${height}px`;
  const present = traces.filter((trace) => trace && (trace.x ?? trace.y).length);
  const draw = () => {
    const settings = { displayModeBar: false, responsive: true, showTips: false };
    Plotly.react(
      canvas,
      present.map((trace) => withDots(trace, canvas, layout)),
      themed(layout, height),
      settings,
    );
  };
  draw();
  for (const event of ['plotly_click', 'plotly_relayout']) canvas.removeAllListeners(event);
  canvas.on('plotly_click', ({ points }) => onclick(points[0]));
  if (present.some((trace) => trace.trials?.length > MOST_DOTS)) canvas.on('plotly_relayout', () => setTimeout(draw));
}

/** A trace of `dots` for Plotly. In a crowd, dots that would cover each other are drawn once until a zoom parts them. */
function withDots({ trials, ...trace }, canvas, layout) {
  if (!trials) return trace;
  let kept = [...trials.keys()];
  if (kept.length > MOST_DOTS) {
    const size = trace.marker.size;
    const column = cells(trace.x, (canvas.offsetWidth - 90) / size, layout.xaxis, canvas.layout?.xaxis);
    const row = trace.yaxis
      ? () => 0
      : cells(trace.y, Math.max(20, canvas.offsetHeight - 120) / size, layout.yaxis, canvas.layout?.yaxis);
    kept = [...new Map(kept.map((at) => [`${column(at)} ${row(at)}`, at])).values()];
  }
  const only = (values) => (Array.isArray(values) ? kept.map((at) => values[at]) : values);
  const shown = only(trials);
  const marker = { ...trace.marker, color: only(trace.marker.color), symbol: only(trace.marker.symbol) };
  return {
    ...trace,
    x: only(trace.x),
    y: only(trace.y),
    marker,
    customdata: shown.map((trial) => trial.id),
    text: only(trace.text) ?? shown.map(hoverText),
  };
}

/** Divides the visible part of an axis into `count` cells, and gives the cell of the value at a position. */
function cells(values, count, axis, drawnAxis) {
  const scaled = axis.type === 'log' ? values.map(Math.log10) : values;
  const extent = [Math.min, Math.max].map((pick) => scaled.reduce((a, b) => pick(a, b)));
  const [start, end] = (drawnAxis?.autorange === false && drawnAxis.range) || axis.range || extent;
  return (at) =>
    Math.max(-1, Math.min(Math.ceil(count) + 1, Math.floor((count * (scaled[at] - start)) / (end - start))));
}

function replayPoint(point) {
  const trial = trialOf(point.customdata ?? point.data.meta);
  if (trial) ask('replay', trial);
}

function themed(layout, height) {
  const axes = Object.entries(layout).filter(([name]) => /^[xy]axis/.test(name));
  return {
    height,
    margin: { l: 56, r: 16, t: 8, b: 44 },
    paper_bgcolor: colour('card'),
    plot_bgcolor: colour('card'),
    font: { family: FONT, size: 12, color: colour('ink') },
    legend: {
      orientation: 'h',
      x: 0,
      y: 1,
      yanchor: 'bottom',
      font: { size: 11 },
      traceorder: 'normal',
      itemwidth: 30,
    },
    hovermode: 'closest',
    hoverlabel: {
      bgcolor: colour('raised'),
      bordercolor: colour('faint'),
      font: { color: colour('ink') },
      align: 'left',
    },
    uirevision: 'kept',
    ...layout,
    ...Object.fromEntries(axes.map(([name, axis]) => [name, themedAxis(axis)])),
  };
}

const themedAxis = ({ title, ...axis }) => ({
  title: { text: title ?? '', standoff: 8, font: { size: 12, color: colour('muted') } },
  tickfont: { size: 11, color: colour('muted') },
  gridcolor: colour('line'),
  zeroline: false,
  automargin: true,
  ...axis,
});

/** A band that marks a player's position on the horizontal axis. */
export const cursorAt = (x) => ({
  type: 'line',
  x0: x,
  x1: x,
  yref: 'paper',
  y0: 0,
  y1: 1,
  line: { color: colour('mark'), width: 10 },
  opacity: 0.22,
  layer: 'below',
});

/** Ticks on whole numbers only, for an axis that spans `most` of them. */
export const wholeTicks = (most) => (most <= 8 ? { dtick: 1, tickformat: 'd' } : { tickformat: ',d' });

/** The names of `labels`, for an axis that has a row for each. */
export function labelTicks(labels) {
  const names = labels.map((label) => run.labels[label].name);
  return toldApart(names, 32, tail).map((name) => `${literally(name)} `);
}

/** The metric's axis. A few results that are far worse than the rest, such as a diverged loss, are left off it. */
export function metricAxis() {
  const title = literally(run.metric.name);
  const axis = { title };
  if (run.ranked.length < 10) return axis;
  const [best, usual, worst] = [metricAt(0), metricAt(0.9), metricAt(1)];
  const span = usual - best;
  if (!span || (worst - best) / span < 50) return axis;
  const range = [best - 0.08 * span, best + 2 * span].sort((a, b) => a - b);
  return { title: `${title} (cut off at ${decimal(best + 2 * span, 3)})`, range };
}

/** One marker for each trial. */
export const dots = (name, trials, x, y, marker, more = {}) => ({
  name,
  mode: 'markers',
  x: trials.map(x),
  y: trials.map(y),
  trials,
  hoverinfo: 'text',
  marker: { size: dotSize(), ...marker },
  ...more,
});

export const dotSize = () => (run.trials.length > 200 ? 5 : 8);

/** Many lines as one trace, which draws far faster. Each line is a list of `[x, y]`. */
export function strands(lines, line, more = {}) {
  const points = lines.flatMap((each) => [...each, [null, null]]);
  return { mode: 'lines', x: points.map(([x]) => x), y: points.map(([, y]) => y), line, hoverinfo: 'skip', ...more };
}
