// How the search went: the metric by trial, the learning curves, and measured against predicted memory.

import { byId, colour } from './dom.js';
import { STATUS_COLOURS, blank, chart, dots, metricAxis, strands, wholeTicks } from './figures.js';
import { byteScale, bytes, literally, percent, whole } from './format.js';
import { drawPareto } from './pareto.js';
import { ALLOCATED, MEMORY } from './quantities.js';
import { hasCourse, hoverText, run, withStatus } from './run.js';
import { progressHeight, scatter, star } from './scatter.js';

const MOST_CURVES = 150;

const idOf = (trial) => trial.id;
const metricOf = (trial) => trial.metric;

export function drawProgress() {
  byId('progress').hidden = !hasCourse();
  if (!hasCourse()) return;
  // All are shown or hidden before any is drawn, since they share a row.
  byId('curves').hidden = !run.trials.some((trial) => trial.curve);
  byId('pareto').hidden = run.quantities.length === 0;
  byId('measured').hidden = !run.trials.some((trial) => trial.measured && trial.cost);
  drawByTrial();
  if (!byId('curves').hidden) drawCurves();
  if (!byId('pareto').hidden) drawPareto();
  if (!byId('measured').hidden) drawMeasured();
}

function drawByTrial() {
  const records = [];
  for (const trial of withStatus('succeeded')) {
    if (trial.metric === undefined) continue; // its result lacks the entry that the run ranks by
    if (records.length === 0 || run.sign * (trial.metric - records.at(-1)[1]) > 0)
      records.push([trial.id, trial.metric]);
  }
  const last = run.trials.at(-1).id;
  if (records.length) records.push([last, run.best.metric]);
  const { traces, axes, anchor } = scatter(run.trials, idOf, metricOf, metricAxis());
  if (!traces.some((trace) => trace.x.length)) return blank('by-trial', 'No trial has finished yet.');
  const line =
    records.length && strands([records], { color: colour('mark'), width: 2, shape: 'hv' }, { name: 'best so far' });
  chart(
    'by-trial',
    [...traces, line, star(idOf, metricOf)],
    { xaxis: { title: 'Trial', anchor, ...wholeTicks(last) }, ...axes, showlegend: true },
    { height: progressHeight() },
  );
}

function curveOf({ curve, reports }) {
  const stride = curve.length > 1 ? (reports - 1) / (curve.length - 1) : 0;
  return curve.map((value, place) => [1 + Math.round(place * stride), value]);
}

function drawCurves() {
  const all = run.trials.filter((trial) => trial.curve);
  const stride = Math.ceil(all.length / MOST_CURVES);
  const shown = all.filter((trial, place) => place % stride === 0 || trial.status === 'running');
  const opacity = shown.length > 50 ? 0.3 : 0.55;
  const group = (name, trials, color, width, more = { opacity }) => ({
    ...strands(trials.map(curveOf), { color: colour(color), width }, { name, hoverinfo: 'text', ...more }),
    mode: trials.some((trial) => trial.reports === 1) ? 'lines+markers' : 'lines',
    marker: { size: 4 },
    text: trials.flatMap((trial) => Array(trial.curve.length + 1).fill(hoverText(trial))),
    customdata: trials.flatMap((trial) => Array(trial.curve.length + 1).fill(trial.id)),
  });
  const traces = Object.entries(STATUS_COLOURS).map(([status, color]) =>
    group(
      status === 'succeeded' ? 'trial' : status,
      shown.filter((trial) => trial.status === status && !trial.origin),
      color,
      1,
    ),
  );
  const takenIn = shown.filter((trial) => trial.origin);
  const best = run.best?.curve && group(`best (trial ${run.best.id})`, [run.best], 'mark', 2.5, {});
  const longest = all.reduce((most, trial) => Math.max(most, trial.reports), 0);
  const layout = {
    xaxis: { title: 'Intermediate result', ...wholeTicks(longest) },
    yaxis: curveAxis(shown),
    showlegend: true,
  };
  chart('curves', [...traces, group('another run', takenIn, 'muted', 1), best, resumptions(shown)], layout, {
    note: stride > 1 ? `${whole(shown.length)} of ${whole(all.length)} curves, evenly spread over the run.` : '',
  });
}

/** A mark wherever a curve was paused and later went on. */
function resumptions(trials) {
  const marks = trials.flatMap((trial) =>
    (trial.pauses ?? [])
      .filter((step) => step < trial.reports)
      .map((step) => ({ trial, point: curveOf(trial).find(([at]) => at >= step) })),
  );
  return {
    name: 'resumed',
    mode: 'markers',
    x: marks.map(({ point }) => point[0]),
    y: marks.map(({ point }) => point[1]),
    text: marks.map(({ trial }) => hoverText(trial)),
    customdata: marks.map(({ trial }) => trial.id),
    hoverinfo: 'text',
    marker: { size: 5, color: colour('card'), line: { width: 1.2, color: colour('wait') } },
  };
}

/** Leaves out what a few diverged curves reach. */
function curveAxis(trials) {
  const values = trials
    .flatMap((trial) => trial.curve)
    .filter((value) => value !== null)
    .sort((a, b) => a - b);
  const [low, high] = [0.05, 0.95].map((share) => values[Math.round(share * (values.length - 1))]);
  const reach = 3 * (high - low);
  if (!reach || values.at(-1) - values[0] < 20 * reach) return { title: 'Metric' };
  return {
    title: 'Metric (outliers cut off)',
    range: [Math.max(values[0], low - reach), Math.min(values.at(-1), high + reach)],
  };
}

function drawMeasured() {
  const trials = run.trials.filter((trial) => trial.measured && trial.cost);
  const most = trials.reduce((top, trial) => Math.max(top, MEMORY.of(trial), trial.measured.peak_reserved), 0);
  const { divisor, unit } = byteScale(most);
  const series = (name, cost, color) => ({
    ...dots(
      name,
      trials,
      (trial) => cost.of(trial) / divisor,
      (trial) => trial.measured[cost.field] / divisor,
      { color: colour(color), opacity: 0.7 },
    ),
    text: trials.map(
      (trial) =>
        `<b>Trial ${trial.id}</b><br>predicted ${bytes(cost.of(trial))}<br>measured ${bytes(trial.measured[cost.field])}<br>${literally(trial.measured.gpu ?? '')}`,
    ),
  });
  const equal = strands(
    [
      [
        [0, 0],
        [most / divisor, most / divisor],
      ],
    ],
    { color: colour('faint'), width: 1, dash: 'dot' },
    { name: 'equal' },
  );
  const errors = trials
    .map((trial) => Math.abs(MEMORY.of(trial) / trial.measured.peak_reserved - 1))
    .sort((a, b) => a - b);
  const layout = {
    xaxis: { title: `Predicted peak (${unit.trim()})` },
    yaxis: { title: `Measured peak (${unit.trim()})` },
  };
  const note = `The median error of the reserved peak is ${percent((errors[errors.length >> 1] + errors[(errors.length - 1) >> 1]) / 2)}.`;
  chart('measured', [equal, series('reserved', MEMORY, 'accent'), series('allocated', ALLOCATED, 'good')], layout, {
    note,
  });
}
