// How the choices of a one-shot search settled, epoch by epoch.

import { byId, colour, offer } from './dom.js';
import { PALETTE, chart, cursorAt, wholeTicks } from './figures.js';
import { bytes, count, decimal, literally, percent, shortened, tail } from './format.js';
import { Player } from './player.js';
import { choiceText, pairs, run } from './run.js';

const epochPlayer = new Player(byId('epoch-player'), 'Epoch', showEpoch);

function candidateText(label, place) {
  const { kind, candidates } = run.labels[label];
  return kind === 'input' ? `input ${place}` : literally(shortened(candidates?.[place] ?? String(place), 24));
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
  byId('supernet').textContent =
    `${method} on a supernet${size}. After epoch ${epoch} it picks ${shortened(pairs(sample).map(choiceText).join(', '), 400)}${result}.`;
  const labels = weighed();
  const height = Math.max(280, 70 + 24 * labels.length);
  drawChances(labels, probabilities, { height, title: `Probability of each candidate after epoch ${epoch}` });
  if (labels.length) drawChancesOverTime(Number(byId('settling-label').value), epoch, Math.min(height, 420));
  if (!byId('by-epoch').hidden) drawByEpoch(epoch, Math.min(height, 420));
  return `Epoch ${epoch} of ${epochs.at(-1).epoch}`;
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
      ticktext: labels.map((label) => `${literally(tail(run.labels[label].name, 32))} `),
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
  const lines = epochs
    .at(-1)
    .probabilities[label].map((_, place) => ({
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
  };
  const layout = {
    xaxis: { title: 'Epoch', ...wholeTicks(epochs.length) },
    yaxis: { title: "Metric of the epoch's pick" },
    shapes: [cursorAt(current)],
  };
  chart('by-epoch', [line], layout, { height, onclick: (point) => epochPlayer.seek(point.pointIndex) });
}
