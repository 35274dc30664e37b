// How the choices of a one-shot search settled, epoch by epoch.

import { byId, colour, offer } from './dom.js';
import { PALETTE, chart, cursorAt, labelTicks, wholeTicks } from './figures.js';
import { bytes, count, decimal, literally, percent, shortened, toldApart } from './format.js';
import { Player } from './player.js';
import { choiceText, pairs, run, sampleOf } from './run.js';

const epochPlayer = new Player(byId('epoch-player'), 'Epoch', showEpoch);

function candidateText(label, place) {
  const described = run.labels[label];
  if (described.kind === 'input') return `input ${place}`;
  described.shortCandidates ??= toldApart(described.candidates ?? [], 24);
  return literally(described.shortCandidates[place] ?? String(place));
}

const weighed = () => Object.keys(run.oneShot.epochs.at(-1).probabilities).map(Number);

byId('settling-label').addEventListener('change', () => showEpoch(epochPlayer.position));

export function drawSettling() {
  byId('settling').hidden = !run.oneShot?.epochs.length;
  if (byId('settling').hidden) return;
  offer(
    byId('settling-label'),
    weighed().map((label) => [label, run.labels[label].name]),
  );
  byId('by-epoch').hidden = run.oneShot.epochs.every(({ metric }) => metric == null);
  epochPlayer.load(run.oneShot.epochs.length);
}

function showEpoch(position) {
  const { epochs, method = run.strategy, supernet } = run.oneShot;
  const { epoch, metric, sample, probabilities } = epochs[position];
  const size = supernet ? ` of ${count(supernet.params)} parameters and ${bytes(supernet.peak_reserved)}` : '';
  const result = metric == null ? '' : `, with a metric of ${decimal(metric)}`;
  const favourite = `After epoch ${epoch} its favourite is ${choicesText(pairs(sample))}${result}.`;
  const outcome = position === epochs.length - 1 ? exportText(new Map(pairs(sample))) : '';
  byId('supernet').textContent = `${method} on a supernet${size}. ${favourite} ${outcome}`.trim();
  const labels = weighed();
  const height = Math.max(280, 70 + 24 * labels.length);
  drawChances(labels, probabilities, { height, title: `Probability of each candidate after epoch ${epoch}` });
  if (labels.length) drawChancesOverTime(Number(byId('settling-label').value), epoch, Math.min(height, 420));
  if (!byId('by-epoch').hidden) drawByEpoch(epoch, Math.min(height, 420));
  return `Epoch ${epoch} of ${epochs.at(-1).epoch}`;
}

const choicesText = (choices) => shortened(choices.map(choiceText).join(', '), 400);

/** How and why the exported trial differs from the last epoch's `favourite`. */
function exportText(favourite) {
  const { best } = run;
  if (!best) return '';
  const exported = `trial ${best.id}, with a metric of ${decimal(best.metric)}`;
  const differing = [...sampleOf(best)].filter(([label, option]) => favourite.get(label) !== option);
  if (differing.length === 0) return `That is the export: ${exported} in the last validation.`;
  return `The export is ${exported}. It has ${choicesText(differing)} instead, since ${whyAnotherExport()}.`;
}

function whyAnotherExport() {
  const isLimited = Object.keys({ ...run.limits, ...run.lowerLimits }).length > 0;
  if (run.oneShot.method === 'RandomOneShot' || run.ranked.length > 1)
    return `a search of the trained supernet picked it, as the best that it found${isLimited ? ' within the limits' : ''}`;
  if (!run.oneShot.finished) return 'the search went on into an epoch that it did not finish';
  const hasLowerLimit = Object.keys(run.lowerLimits).length > 0;
  const beyond = hasLowerLimit ? 'outside the limits' : 'over the limits';
  return `the favourite is ${isLimited ? beyond : 'refused'}, and this is the likeliest candidate that is not`;
}

function drawChances(labels, probabilities, options) {
  const rows = [...labels.keys()];
  const chances = labels.map((label) => probabilities[label] ?? []);
  // Where several inputs are chosen their chances add up to more than one, and the bar shows their proportions.
  const totals = chances.map((each) =>
    Math.max(
      1,
      each.reduce((sum, chance) => sum + chance, 0),
    ),
  );
  const bars = Array.from({ length: Math.max(0, ...chances.map((each) => each.length)) }, (_, place) => {
    const texts = rows.map((row) =>
      place < chances[row].length ? `${candidateText(labels[row], place)} · ${percent(chances[row][place])}` : '',
    );
    return {
      type: 'bar',
      orientation: 'h',
      y: rows,
      x: rows.map((row) => (chances[row][place] ?? 0) / totals[row]),
      text: texts,
      hovertext: texts,
      hoverinfo: 'text',
      textposition: 'inside',
      insidetextanchor: 'middle',
      textangle: 0,
      textfont: { size: 11, color: '#10151c' },
      marker: {
        color: PALETTE[place % PALETTE.length],
        opacity: rows.map((row) => (chances[row][place] === Math.max(...chances[row]) ? 1 : 0.7)),
        line: { color: colour('card'), width: 1 },
      },
    };
  });
  const layout = {
    barmode: 'stack',
    showlegend: false,
    uniformtext: { mode: 'hide', minsize: 10 },
    xaxis: { range: [0, 1], tickformat: '.0%', fixedrange: true },
    yaxis: {
      tickvals: rows,
      ticktext: labelTicks(labels),
      range: [rows.length - 0.5, -0.5],
      showgrid: false,
      fixedrange: true,
    },
  };
  const onclick = (point) => {
    byId('settling-label').value = labels[point.y];
    showEpoch(epochPlayer.position);
  };
  chart('chances', bars, layout, { ...options, onclick });
}

function drawChancesOverTime(label, current, height) {
  const { epochs } = run.oneShot;
  const lines = epochs.at(-1).probabilities[label].map((_, place) => ({
    name: candidateText(label, place),
    x: epochs.map((each) => each.epoch),
    y: epochs.map((each) => each.probabilities[label]?.[place]),
    mode: epochs.length > 30 ? 'lines' : 'lines+markers',
    line: { color: PALETTE[place % PALETTE.length], width: 2 },
    marker: { size: 5 },
  }));
  const layout = {
    xaxis: { title: 'Epoch', ...wholeTicks(epochs.length) },
    yaxis: { title: 'Probability', tickformat: '.0%', hoverformat: '.1%', rangemode: 'tozero' },
    shapes: [cursorAt(current)],
    showlegend: true,
    uirevision: label,
  };
  chart('chances-over-time', lines, layout, { height, onclick: (point) => epochPlayer.seek(point.pointIndex) });
}

function drawByEpoch(current, height) {
  const { epochs } = run.oneShot;
  const line = {
    x: epochs.map((each) => each.epoch),
    y: epochs.map((each) => each.metric),
    line: { color: colour('accent') },
    connectgaps: true,
    name: "the epoch's favourite",
  };
  const exported = run.best && {
    name: `the export (trial ${run.best.id})`,
    x: [epochs.at(-1).epoch],
    y: [run.best.metric],
    mode: 'markers',
    marker: { symbol: 'star', size: 15, color: colour('mark') },
  };
  const layout = {
    xaxis: { title: 'Epoch', ...wholeTicks(epochs.length) },
    yaxis: { title: 'Metric' },
    showlegend: true,
    shapes: [cursorAt(current)],
  };
  chart('by-epoch', [line, exported], layout, {
    height,
    onclick: (point) => epochPlayer.seek(point.x - epochs[0].epoch),
  });
}
