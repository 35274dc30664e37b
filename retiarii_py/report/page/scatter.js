// Trials as dots, by what became of them.

import { colour } from './dom.js';
import { STATUS_COLOURS, dotSize, dots } from './figures.js';
import { run } from './run.js';

export const progressHeight = () => (run.trials.some((trial) => trial.metric !== undefined || trial.curve) ? 270 : 130);

/** Trials that have a `y` as dots, and those that were rejected or failed without one in a strip below them. */
export function scatter(trials, x, y, yaxis) {
  const placed = trials.filter((trial) => y(trial) !== undefined);
  const traces = Object.entries(dotStyles()).map(([name, marker]) =>
    dots(
      name,
      placed.filter((trial) => kindOfDot(trial) === name),
      x,
      y,
      marker,
    ),
  );
  const unplaced = (status) => trials.filter((trial) => trial.status === status && y(trial) === undefined);
  const lanes = ['rejected', 'failed'].filter((status) => unplaced(status).length);
  if (lanes.length === 0) return { traces, axes: { yaxis }, anchor: 'y' };

  const strip = lanes.map((status, lane) =>
    dots(status, unplaced(status), x, () => lane, cross(status), { yaxis: 'y2', showlegend: false }),
  );
  const share = placed.length ? 0.08 * lanes.length : 0.99;
  const axes = {
    yaxis: { ...yaxis, domain: [Math.min(share + 0.04, 0.995), 1], visible: placed.length > 0 },
    yaxis2: {
      domain: [0, share],
      range: [-0.6, lanes.length - 0.4],
      tickvals: [...lanes.keys()],
      ticktext: lanes,
      fixedrange: true,
      showgrid: false,
    },
  };
  return { traces: [...traces, ...strip], axes, anchor: 'y2' };
}

function kindOfDot(trial) {
  if (trial.status !== 'succeeded') return trial.status;
  if (trial.origin) return 'another run';
  return trial.plan ? 'checkpointed' : 'trial';
}

const ring = (status) => ({ color: colour(STATUS_COLOURS[status]), symbol: 'circle-open' });

const cross = (status) => ({
  symbol: 'x-thin',
  size: Math.min(7, dotSize() + 1),
  line: { width: 1.3, color: colour(STATUS_COLOURS[status]) },
});

const dotStyles = () => ({
  trial: { color: colour('accent'), opacity: 0.65 },
  'another run': { color: colour('muted'), symbol: 'square', opacity: 0.65 },
  checkpointed: { color: colour('plan'), symbol: 'diamond', size: dotSize() + 1 },
  pruned: ring('pruned'),
  paused: ring('paused'),
  running: ring('running'),
  unfinished: ring('unfinished'),
  rejected: cross('rejected'),
  failed: cross('failed'),
});

/** Marks the best trial, if it has a place in this chart. */
export function star(x, y) {
  const { best } = run;
  if (!best || !Number.isFinite(x(best)) || !Number.isFinite(y(best))) return undefined;
  const marker = { symbol: 'star', size: 15, color: colour('mark'), line: { width: 1, color: colour('card') } };
  return dots('best', [best], x, y, marker, { cliponaxis: false });
}
