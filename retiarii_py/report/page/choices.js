// Which choices matter most, and how the options of one compare.

import { byId, colour, groupBy, offer } from './dom.js';
import { blank, chart, dots, labelTicks, metricAxis } from './figures.js';
import { literally, percent, toldApart, whole } from './format.js';
import { hoverText, optionText, run } from './run.js';
import { star } from './scatter.js';

const MOST_BARS = 14;
const MOST_OPTIONS = 24;
const MOST_BOX_DOTS = 400;
const FEW_TRIALS = 30;

let pickedLabel;

const pickLabel = (label) => {
  pickedLabel = run.labels[label].name;
  drawChoices();
};

byId('option-label').addEventListener('change', (event) => pickLabel(event.target.value));

export function drawChoices() {
  byId('choices').hidden = run.ranked.length < 2 || run.labels.length === 0;
  if (byId('choices').hidden) return;
  const share = (label) => run.importance[label] ?? -1;
  const order = [...run.labels.keys()].sort((a, b) => share(b) - share(a));
  const label = order.find((each) => run.labels[each].name === pickedLabel) ?? order[0];
  offer(
    byId('option-label'),
    run.labels.map((each, number) => [number, each.name]),
    label,
  );
  drawImportance(order.slice(0, MOST_BARS), label);
  drawOptions(label);
}

function drawImportance(labels, selected) {
  if (run.importance.length === 0)
    return blank('importance', 'This needs at least eight trials that succeeded, with metrics that differ.');
  const rows = [...labels.keys()];
  const shares = labels.map((label) => run.importance[label]);
  const bars = {
    type: 'bar',
    orientation: 'h',
    x: shares.map((share) => share ?? 0),
    y: rows,
    text: shares.map((share) => (share === null ? 'not varied' : percent(share))),
    textposition: 'outside',
    cliponaxis: false,
    hoverinfo: 'none',
    width: 0.65,
    marker: { color: labels.map((label) => colour(label === selected ? 'mark' : 'accent')) },
  };
  const layout = {
    xaxis: {
      title: "Share of the metric's variance",
      tickformat: '.0%',
      range: [0, Math.max(0.1, shares[0] * 1.15)],
      fixedrange: true,
    },
    yaxis: {
      tickvals: rows,
      ticktext: labelTicks(labels),
      range: [rows.length - 0.4, -0.6],
      showgrid: false,
      fixedrange: true,
    },
    uirevision: null,
  };
  const rest = Math.max(0, 1 - run.importance.reduce((sum, share) => sum + share, 0));
  const remark =
    run.ranked.length < FEW_TRIALS
      ? `With only ${run.ranked.length} trials, chance alone can give a choice a large share.`
      : `The remaining ${percent(rest)} is noise, or comes from combinations of choices.`;
  const note = `Each choice's own effect in the trials that succeeded, fitted together with the others. ${remark}`;
  chart('importance', [bars], layout, { note, height: 320, onclick: (point) => pickLabel(labels[point.y]) });
}

/** A range that only trials reveal, such as a mutator's in a branch, is known by its many numbers. */
function isRange(label) {
  const { range, kind, literals } = run.labels[label];
  return range || (!kind && literals.length > MOST_OPTIONS && literals.every((text) => Number.isFinite(Number(text))));
}

function drawRange(label, optionOf) {
  const { name, range, literals } = run.labels[label];
  const x = (trial) => (optionOf(trial) === undefined ? undefined : Number(literals[optionOf(trial)]));
  const trials = run.ranked.filter((trial) => x(trial) !== undefined);
  const layout = {
    xaxis: { title: literally(name), ...(range?.log && { type: 'log', tickformat: '~g', dtick: logTicks(range) }) },
    yaxis: metricAxis(),
    showlegend: true,
    uirevision: label,
  };
  const points = dots('trial', trials, x, run.metric.of, { color: colour('accent'), opacity: 0.65 });
  chart('by-option', [points, star(x, run.metric.of)], layout, { height: 320 });
}

const logTicks = ({ low, high }) => (high / low >= 100 ? 1 : undefined);

function drawOptions(label) {
  const optionOf = ({ sample }) => sample[sample.findIndex((number, at) => at % 2 === 0 && number === label) + 1 || -1];
  const groups = [...groupBy(run.ranked, optionOf)].filter(([option]) => option !== undefined);
  if (groups.length === 0) return blank('by-option', 'No finished trial uses this choice.');
  if (isRange(label)) return drawRange(label, optionOf);
  const shown = groups.slice(0, MOST_OPTIONS).sort(([a], [b]) => a - b);
  const boxes = shown.map(([, trials], place) => ({
    type: 'box',
    x0: place,
    y: trials.map((trial) => trial.metric),
    text: trials.map(hoverText),
    customdata: trials.map((trial) => trial.id),
    boxpoints: run.ranked.length <= MOST_BOX_DOTS ? 'all' : false,
    pointpos: 0,
    jitter: 0.5,
    hoveron: 'points',
    hoverinfo: 'text',
    width: 0.5,
    line: { color: colour('accent'), width: 1.2 },
    fillcolor: colour('accent-wash'),
    marker: { size: 5, opacity: 0.7 },
  }));
  const names = shown.map(([option]) => optionText(label, option));
  const ticktext = toldApart(names, 18).map((name, at) => `${literally(name)}<br>n = ${whole(shown[at][1].length)}`);
  const layout = {
    xaxis: { tickvals: [...shown.keys()], ticktext, showgrid: false, range: [-0.6, shown.length - 0.4] },
    yaxis: metricAxis(),
    showlegend: false,
    uirevision: label,
  };
  const note =
    groups.length > shown.length ? `The ${shown.length} of ${groups.length} options that have the best trials.` : '';
  chart('by-option', boxes, layout, { note, height: 320 });
}
