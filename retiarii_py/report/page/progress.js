// How the search went: the metric by trial, the learning curves, and the metric against a cost.

import { byId, colour, offer } from './dom.js';
import { blank, chart, dotSize, dots, metricAxis, strands, wholeTicks } from './figures.js';
import { byteScale, bytes, literally, percent, whole } from './format.js';
import { ALLOCATED, COSTS, FLOPS, MEMORY, PARAMS, hasCourse, hoverText, run, trialOf, withStatus } from './run.js';

const MOST_CURVES = 150;

const idOf = (trial) => trial.id;
const metricOf = (trial) => trial.metric;

byId('pareto-cost').addEventListener('change', () => drawPareto());

export function drawProgress() {
  byId('progress').hidden = !hasCourse();
  if (!hasCourse()) return;
  // All are shown or hidden before any is drawn, since they share a row.
  byId('curves').hidden = !run.trials.some((trial) => trial.curve);
  byId('pareto').hidden = !run.trials.some((trial) => trial.cost);
  byId('measured').hidden = !run.trials.some((trial) => trial.measured && trial.cost);
  drawByTrial();
  if (!byId('curves').hidden) drawCurves();
  if (!byId('pareto').hidden) drawPareto();
  if (!byId('measured').hidden) drawMeasured();
}

/** Trials with a metric as dots, and those without one in a strip below them. */
function scatter(trials, x) {
  const scored = trials.filter((trial) => trial.metric !== undefined);
  const plain = (status) => scored.filter((trial) => trial.status === status && !trial.plan);
  const lanes = ['rejected', 'failed'].filter((status) => trials.some((trial) => trial.status === status));
  const strip = lanes.map((status, lane) => {
    const marker = {
      symbol: 'x-thin',
      size: Math.min(7, dotSize() + 1),
      line: { width: 1.3, color: colour(status === 'failed' ? 'bad' : 'faint') },
    };
    return dots(
      status,
      trials.filter((trial) => trial.status === status),
      x,
      () => lane,
      marker,
      { yaxis: 'y2', showlegend: false },
    );
  });
  const traces = [
    dots('trial', plain('succeeded'), x, metricOf, { color: colour('accent'), opacity: 0.65 }),
    dots('pruned', plain('pruned'), x, metricOf, { color: colour('faint'), symbol: 'circle-open' }),
    dots(
      'checkpointed',
      scored.filter((trial) => trial.plan),
      x,
      metricOf,
      { color: colour('plan'), symbol: 'diamond', size: dotSize() + 1 },
    ),
    ...strip,
  ];
  if (lanes.length === 0) return { traces, axes: { yaxis: metricAxis() }, anchor: 'y' };
  const share = scored.length ? 0.08 * lanes.length : 0.99;
  const yaxis2 = {
    domain: [0, share],
    range: [-0.6, lanes.length - 0.4],
    tickvals: lanes.map((_, lane) => lane),
    ticktext: lanes,
    fixedrange: true,
    showgrid: false,
  };
  const yaxis = { ...metricAxis(), domain: [Math.min(share + 0.04, 0.995), 1], visible: scored.length > 0 };
  return { traces, axes: { yaxis, yaxis2 }, anchor: 'y2' };
}

const star = (x) =>
  run.best &&
  dots(
    'best',
    [run.best],
    x,
    metricOf,
    { symbol: 'star', size: 15, color: colour('mark'), line: { width: 1, color: colour('card') } },
    { showlegend: false, cliponaxis: false },
  );

function drawByTrial() {
  const records = [];
  for (const trial of withStatus('succeeded')) {
    if (records.length === 0 || run.sign * (trial.metric - records.at(-1)[1]) > 0)
      records.push([trial.id, trial.metric]);
  }
  const last = run.trials.at(-1).id;
  if (records.length) records.push([last, run.best.metric]);
  const { traces, axes, anchor } = scatter(run.trials, idOf);
  if (!traces.some((trace) => trace.x.length)) return blank('by-trial', 'No trial has finished yet.');
  const line =
    records.length && strands([records], { color: colour('mark'), width: 2, shape: 'hv' }, { name: 'best so far' });
  chart(
    'by-trial',
    [...traces, line, star(idOf)],
    { xaxis: { title: 'Trial', anchor, ...wholeTicks(last) }, ...axes, showlegend: true },
    { height: progressHeight() },
  );
}

const progressHeight = () => (run.trials.some((trial) => trial.metric !== undefined || trial.curve) ? 270 : 130);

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
  const colours = { succeeded: 'accent', pruned: 'faint', failed: 'bad', running: 'good' };
  const traces = Object.entries(colours).map(([status, color]) =>
    group(
      status === 'succeeded' ? 'trial' : status,
      shown.filter((trial) => trial.status === status),
      color,
      1,
    ),
  );
  const best = run.best?.curve && group(`best (trial ${run.best.id})`, [run.best], 'mark', 2.5, {});
  const longest = all.reduce((most, trial) => Math.max(most, trial.reports), 0);
  const layout = {
    xaxis: { title: 'Intermediate result', ...wholeTicks(longest) },
    yaxis: curveAxis(shown),
    showlegend: true,
  };
  chart('curves', [...traces, best], layout, {
    note: stride > 1 ? `${whole(shown.length)} of ${whole(all.length)} curves, evenly spread over the run.` : '',
  });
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

function drawPareto() {
  const select = byId('pareto-cost');
  const names = { [MEMORY.place]: 'memory', [FLOPS.place]: 'FLOPs' };
  offer(
    select,
    [MEMORY, ALLOCATED, PARAMS, FLOPS].map((cost) => [cost.place, names[cost.place] ?? cost.name.toLowerCase()]),
  );
  const cost = COSTS[select.value];
  const priced = run.trials.filter((trial) => trial.cost);
  const amounts = priced.map(cost.of).sort((a, b) => a - b);
  const limit = run.limits[cost.field];
  const { divisor, unit } = cost.scale(amounts[amounts.length >> 1]);
  const x = (trial) => cost.of(trial) / divisor;
  const { traces, axes, anchor } = scatter(priced, x);
  const front = run.fronts[cost.place].map(trialOf);
  const logarithmic = amounts[0] > 0 && Math.max(amounts.at(-1), limit ?? 0) / amounts[0] > 30;
  const title = cost === MEMORY ? 'Predicted peak memory' : cost.name;
  const xaxis = {
    title: unit ? `${title} (${unit.trim()})` : title,
    anchor,
    ...(logarithmic && { type: 'log', dtick: 'D2', tickformat: '~g', minorloglabels: 'complete' }),
  };
  const layout = { xaxis, ...axes, showlegend: true, uirevision: cost.field };
  if (limit) {
    const at = limit / divisor;
    const label = {
      text: `limit ${cost.write(limit)}`,
      textangle: -90,
      xanchor: 'left',
      yanchor: 'top',
      font: { size: 11, color: colour('bad') },
    };
    layout.shapes = [
      {
        type: 'line',
        x0: at,
        x1: at,
        yref: 'paper',
        y0: 0,
        y1: 1,
        line: { color: colour('bad'), width: 1.5, dash: 'dash' },
      },
    ];
    layout.annotations = [{ x: logarithmic ? Math.log10(at) : at, y: 1, yref: 'paper', showarrow: false, ...label }];
  }
  const onFront = dots(
    'Pareto front',
    front,
    x,
    metricOf,
    {
      color: front.map((trial) => colour(trial.plan ? 'plan' : 'mark')),
      size: Math.max(6, dotSize()),
      symbol: front.map((trial) => (trial.plan ? 'diamond' : 'circle')),
    },
    { showlegend: false },
  );
  const frontLine =
    front.length &&
    strands(
      [front.map((trial) => [x(trial), trial.metric])],
      { color: colour('mark'), width: 2, shape: 'hv' },
      { name: 'Pareto front' },
    );
  const roomForLimit = limit && {
    x: [limit / divisor],
    y: [run.best?.metric],
    mode: 'markers',
    opacity: 0,
    hoverinfo: 'skip',
    showlegend: false,
  };
  const beyond = cost === MEMORY && priced.some((trial) => trial.status !== 'rejected' && cost.of(trial) > limit);
  const note = beyond
    ? 'Peaks are without a limit. A trial beyond it can still fit, since the allocator then gives back its cache.'
    : '';
  chart('pareto', [...traces, frontLine, onFront, star(x), roomForLimit], layout, { note, height: progressHeight() });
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
  const note = `The median error of the reserved peak is ${percent(errors[errors.length >> 1])}.`;
  chart('measured', [equal, series('reserved', MEMORY, 'accent'), series('allocated', ALLOCATED, 'good')], layout, {
    note,
  });
}
