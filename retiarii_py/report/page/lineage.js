// The tree of who came from whom. A run without parents is arranged by the first mutations that trials share.

import { byId, colour, groupBy, isDark } from './dom.js';
import { STATUS_COLOURS, chart, dotSize, dots, strands, wholeTicks } from './figures.js';
import { literally, tail } from './format.js';
import { STATUSES, choiceText, hasCourse, metricAt, parentOf, run } from './run.js';

const MOST_NAMED = 60;
const NAMED_DOT = 20; // pixels

export function drawLineage() {
  byId('lineage').hidden = !hasCourse();
  if (!hasCourse()) return;
  const evolved = run.trials.some(parentOf);
  const nodes = evolved ? familyTree() : prefixTree();
  const leaves = spread(nodes);
  const nodeOf = new Map(nodes.map((node) => [node.trial, node]));
  const [x, y] = [(trial) => nodeOf.get(trial).depth, (trial) => nodeOf.get(trial).row];
  const path = [];
  for (let node = run.best && nodeOf.get(run.best); node?.parent; node = node.parent) path.push(node);

  const deepest = nodes.reduce((most, node) => Math.max(most, node.depth), 0);
  const named = run.trials.length <= MOST_NAMED && generationWidth(deepest) >= NAMED_DOT;
  const size = named ? NAMED_DOT : dotSize() + 2;
  const numbered = (trials, color) =>
    named && {
      ...dots('', trials, x, y, {}),
      mode: 'text',
      text: trials.map((trial) => trial.id),
      textfont: { size: 10, color },
      hoverinfo: 'skip',
      showlegend: false,
    };
  // The latest result of a pruned or paused trial has no place on a scale of final ones.
  const isScored = (trial) => trial.status === 'succeeded' && trial.metric !== undefined;
  const scored = run.trials.filter(isScored).sort((a, b) => run.sign * (a.metric - b.metric));
  const unscored = (status) => run.trials.filter((trial) => !isScored(trial) && trial.status === status);
  const scale = scored.length ? metricScale() : {};
  const hollow = (color, symbol) => ({
    size: named ? 17 : size,
    symbol,
    color: colour('card'),
    line: { width: 1.2, color: colour(color) },
  });
  const trail =
    run.best &&
    strands(
      [path.reverse().flatMap(branch)],
      { color: colour('mark'), width: 3 },
      { name: `path to the best (trial ${run.best.id})`, legendrank: 1 },
    );
  const traces = [
    strands(
      [tour(nodes)],
      { color: colour('faint'), width: named ? 1 : 0.5, simplify: false },
      { showlegend: false, opacity: 0.7 },
    ),
    named && trail,
    {
      x: [0],
      y: [nodes[0].row],
      mode: 'markers+text',
      text: ['space'],
      textposition: 'middle left',
      marker: { size: 9, color: colour('muted') },
      hoverinfo: 'skip',
      showlegend: false,
      cliponaxis: false,
    },
    ...STATUSES.map((status) =>
      dots(status, unscored(status), x, y, hollow(STATUS_COLOURS[status], status === 'rejected' ? 'square' : 'circle')),
    ),
    dots('', scored, x, y, { size, color: scored.map((trial) => trial.metric), ...scale }, { showlegend: false }),
    !named && trail,
    dots(
      'checkpointed',
      run.trials.filter((trial) => trial.plan),
      x,
      y,
      { size: size + 5, symbol: 'diamond-open', color: colour('plan') },
    ),
    run.best &&
      dots(
        '',
        [run.best],
        x,
        y,
        { size: size + 7, symbol: 'circle-open', color: colour('mark'), line: { width: 2.5 } },
        { showlegend: false },
      ),
    numbered(
      run.trials.filter((trial) => !isScored(trial)),
      colour('muted'),
    ),
    numbered(
      scored,
      scored.map((trial) => (isPale(trial.metric, scale) ? '#10151c' : '#ffffff')),
    ),
  ];
  const layout = {
    margin: { l: 52, r: 16, t: 8, b: 44 },
    xaxis: { title: evolved ? 'Generation' : 'Mutations applied', showgrid: false, ...wholeTicks(deepest) },
    yaxis: { visible: false, range: [leaves - 0.2 + leaves * 0.02, -0.8 - leaves * 0.02] },
    annotations:
      lettersPerGeneration(deepest) >= 10
        ? path.filter((node) => node.change).map((node) => caption(node, deepest))
        : [],
    showlegend: true,
  };
  chart('tree', traces, layout, {
    height: Math.min(named ? 1500 : 560, Math.max(220, 100 + 23 * leaves)),
    title: evolved ? 'Each trial under its parent' : 'Trials by the mutations that they share',
    note: evolved ? '' : 'No trial has a parent, so branches part where histories first differ.',
    hint: 'Click a trial to replay it.',
  });
}

/** Nodes come after their parents. The first is the space. */
function familyTree() {
  const nodes = new Map([[undefined, { depth: 0 }]]);
  for (const trial of run.trials) {
    const parent = nodes.get(parentOf(trial));
    nodes.set(trial, { trial, parent, depth: parent.depth + 1, change: parent.trial && trial.mutations?.slice(0, 2) });
  }
  return [...nodes.values()];
}

function prefixTree() {
  const nodes = [{ depth: 0, trials: run.trials }];
  const mutation = (trial, depth) => (trial.mutations ?? trial.sample).slice(2 * depth, 2 * depth + 2);
  for (const parent of nodes) {
    const { depth, trials = [] } = parent;
    const groups = groupBy(trials, (trial) => mutation(trial, depth).join() || trial.id);
    for (const group of [...groups.values()].sort((a, b) => mutation(a[0], depth)[1] - mutation(b[0], depth)[1])) {
      const held = group.length === 1 ? { trial: group[0] } : { trials: group };
      nodes.push({ parent, depth: depth + 1, change: mutation(group[0], depth), ...held });
    }
  }
  return nodes;
}

/** Gives each leaf a row of its own, and each parent the middle of its rows. Returns the number of rows. */
function spread(nodes) {
  for (const node of [...nodes].reverse()) {
    node.rows ??= 1;
    if (node.parent) node.parent.rows = (node.parent.rows ?? 0) + node.rows;
  }
  for (const node of nodes) {
    node.free = node.parent?.free ?? 0;
    node.row = node.free + (node.rows - 1) / 2;
    if (node.parent) node.parent.free += node.rows;
  }
  return nodes[0].rows;
}

/** Every branch in one stroke, out to each leaf and back, since Plotly makes an element of each separate line. */
function tour(nodes) {
  const children = groupBy(nodes, (node) => node.parent);
  const points = [];
  const pending = children.get(nodes[0]).map((node) => ({ node }));
  while (pending.length) {
    const { node, returning } = pending.pop();
    if (returning) {
      points.push(...branch(node).reverse().slice(1));
    } else {
      points.push(...branch(node).slice(points.length ? 1 : 0));
      pending.push({ node, returning: true });
      for (const child of children.get(node) ?? []) pending.push({ node: child });
    }
  }
  return points;
}

function branch({ parent, depth, row }) {
  const fork = parent.depth + 0.25;
  return [
    [parent.depth, parent.row],
    [fork, parent.row],
    [fork, row],
    [depth, row],
  ];
}

const generationWidth = (deepest) => (byId('tree').offsetWidth - 150) / deepest;

/** How long a caption may be, if it is not to run into the next. */
const lettersPerGeneration = (deepest) => Math.floor((0.7 * generationWidth(deepest)) / 6);

const caption = ({ depth, row, change }, deepest) => ({
  x: depth,
  y: row,
  xanchor: 'right',
  xshift: -13, // clear of the trial's dot
  yanchor: 'bottom',
  showarrow: false,
  font: { size: 11, color: colour('mark') },
  text: change.length ? literally(tail(choiceText(change), lettersPerGeneration(deepest))) : '',
});

/** The best trials stand out most from the background. The worst tenth share one colour. */
function metricScale() {
  const ends = [metricAt(0), metricAt(0.9)];
  const shades = isDark() ? ['#3b3f7c', '#2a7f8e', '#4ac16d', '#f4e45c'] : ['#e6ee9c', '#6cc5a5', '#2a85b8', '#1c2a7a'];
  return {
    colorscale: shades.map((shade, place) => [place / 3, shade]),
    reversescale: run.sign < 0,
    cmin: Math.min(...ends),
    cmax: Math.max(...ends),
    colorbar: {
      title: { text: literally(run.metric.name), font: { size: 11 } },
      thickness: 10,
      outlinewidth: 0,
      tickfont: { size: 11 },
      len: 200,
      lenmode: 'pixels',
    },
  };
}

function isPale(metric, { cmin, cmax }) {
  const goodness = cmax > cmin ? (run.sign > 0 ? metric - cmin : cmax - metric) / (cmax - cmin) : 0.5;
  return isDark() ? goodness > 0.5 : goodness < 0.5;
}
