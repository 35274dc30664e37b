// Which choices matter most, and how the options of one compare.

import { byId, colour, groupBy, offer } from './dom.js';
import { blank, chart, metricAxis } from './figures.js';
import { literally, percent, shortened, tail, whole } from './format.js';
import { hoverText, optionText, run } from './run.js';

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
  const share = (label) => run.importance[label] ?? 0;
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
    return blank('importance', 'This needs at least four finished trials whose metrics differ.');
  const rows = [...labels.keys()];
  const shares = labels.map((label) => run.importance[label]);
  const bars = {
    type: 'bar',
    orientation: 'h',
    x: shares,
    y: rows,
    text: shares.map(percent),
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
      ticktext: labels.map((label) => `${literally(tail(run.labels[label].name, 32))} `),
      range: [rows.length - 0.4, -0.6],
      showgrid: false,
      fixedrange: true,
    },
    uirevision: null,
  };
  const caution = run.ranked.length < FEW_TRIALS ? ` With ${run.ranked.length} trials this is a rough guide.` : '';
  const note = `Each choice's own effect, fitted together with the others and scaled down where chance could give it.${caution}`;
  chart('importance', [bars], layout, { note, height: 320, onclick: (point) => pickLabel(labels[point.y]) });
}

function drawOptions(label) {
  const optionOf = ({ sample }) => sample[sample.findIndex((number, at) => at % 2 === 0 && number === label) + 1 || -1];
  const groups = [...groupBy(run.ranked, optionOf)].filter(([option]) => option !== undefined);
  if (groups.length === 0) return blank('by-option', 'No finished trial uses this choice.');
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
  const ticktext = shown.map(
    ([option, trials]) => `${literally(shortened(optionText(label, option), 18))}<br>n = ${whole(trials.length)}`,
  );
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
