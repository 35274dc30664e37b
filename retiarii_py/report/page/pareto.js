// Any quantity against any other, with the Pareto front between them and their limits.

import { byId, colour, html, offer, refill } from './dom.js';
import { chart, dotSize, dots, metricAxis, strands } from './figures.js';
import { literally, plural } from './format.js';
import { MEMORY, limitsOn } from './quantities.js';
import { frontOf, otherObjectives, run } from './run.js';
import { progressHeight, scatter, star } from './scatter.js';

const WIDE_RANGE = 30; // from this ratio on, an axis is logarithmic

/** The directions that the reader has set, by field. */
const chosenSigns = new Map();
const signOf = (quantity) => chosenSigns.get(quantity.field) ?? quantity.sign;

for (const id of ['pareto-gain', 'pareto-cost']) byId(id).addEventListener('change', () => drawPareto());

function quantityIn(id, quantities) {
  offer(
    byId(id),
    quantities.map(({ field, name }) => [field, name]),
  );
  return quantities[byId(id).selectedIndex];
}

export function drawPareto() {
  const along = quantityIn('pareto-gain', [run.metric, ...run.quantities]);
  const across = quantityIn('pareto-cost', [...new Set([...otherObjectives(), ...run.quantities, run.metric])]);
  refill(byId('directions'), [...new Set([along, across])].filter((each) => each.isGuessed).map(directionSwitch));

  const x = axisOf(across, 'x');
  const y = axisOf(along, 'y');
  const placed = run.trials.filter((trial) => across.of(trial) !== undefined);
  const { traces, axes, anchor } = scatter(placed, x.of, y.of, along === run.metric ? metricAxis() : y.axis);
  const front = frontOf([across, along], signOf);
  const layout = {
    xaxis: { ...x.axis, anchor },
    ...axes,
    shapes: [...x.limits, ...y.limits].map(({ line }) => line),
    annotations: [...x.limits, ...y.limits].map(({ label }) => label),
    showlegend: true,
    uirevision: `${along.field} ${across.field}`,
  };
  chart('pareto', [...traces, ...frontTraces(front, x.of, y.of), star(x.of, y.of)], layout, {
    note: paretoNote(across, along),
    height: progressHeight(),
  });
}

function directionSwitch(quantity) {
  const onchange = ({ target }) => {
    chosenSigns.set(quantity.field, target.checked ? 1 : -1);
    drawPareto();
  };
  const box = html('input', { type: 'checkbox', checked: signOf(quantity) > 0, onchange, 'data-key': quantity.field });
  return html('label', {}, box, ` higher ${quantity.name} is better`);
}

/** For the axis `letter`: its layout, a trial's place on it, and the marks of the quantity's limits. */
function axisOf(quantity, letter) {
  const limits = limitsOn(quantity, run);
  const amounts = run.trials.map(quantity.of).filter((amount) => amount !== undefined);
  const sorted = [...amounts, ...limits.map(({ at }) => at)].sort((a, b) => a - b);
  const { divisor, unit } = quantity.scale(sorted[sorted.length >> 1]);
  const isLogarithmic = quantity !== run.metric && sorted[0] > 0 && sorted.at(-1) / sorted[0] > WIDE_RANGE;
  const dtick = sorted.at(-1) / sorted[0] > 1000 ? 1 : 'D2';
  const name = quantity === MEMORY ? 'Predicted peak memory' : literally(quantity.name);
  return {
    of: (trial) => (quantity.of(trial) === undefined ? undefined : quantity.of(trial) / divisor),
    axis: {
      title: unit ? `${name} (${unit.trim()})` : name,
      ...(isLogarithmic && { type: 'log', dtick, tickformat: '~g', minorloglabels: 'complete' }),
    },
    limits: limits.map(({ at, text }) => limitMarks(letter, at / divisor, text, isLogarithmic)),
  };
}

function limitMarks(letter, at, text, isLogarithmic) {
  const other = letter === 'x' ? 'y' : 'x';
  const style = { color: colour('bad'), width: 1.5, dash: 'dash' };
  const span = { [`${other}ref`]: 'paper', [`${other}0`]: 0, [`${other}1`]: 1 };
  const placing = letter === 'x' ? { textangle: -90, xanchor: 'left' } : { xanchor: 'right' };
  return {
    line: { type: 'line', [`${letter}0`]: at, [`${letter}1`]: at, ...span, line: style },
    label: {
      text,
      [letter]: isLogarithmic ? Math.log10(at) : at,
      [other]: 1,
      [`${other}ref`]: 'paper',
      ...placing,
      yanchor: 'top',
      showarrow: false,
      font: { size: 11, color: colour('bad') },
    },
  };
}

function frontTraces(front, x, y) {
  if (front.length === 0) return [];
  const points = front.map((trial) => [x(trial), y(trial)]);
  const marker = {
    color: front.map((trial) => colour(trial.plan ? 'plan' : 'mark')),
    size: Math.max(6, dotSize()),
    symbol: front.map((trial) => (trial.plan ? 'diamond' : trial.origin ? 'square' : 'circle')),
  };
  return [
    strands([points], { color: colour('mark'), width: 2, shape: 'hv' }, { name: 'Pareto front' }),
    dots('Pareto front', front, x, y, marker, { showlegend: false }),
  ];
}

function paretoNote(across, along) {
  const trained = run.trials.filter((trial) => trial.metric !== undefined);
  const lacking = trained.filter((trial) => across.of(trial) === undefined || along.of(trial) === undefined).length;
  const isBeyond = (trial) => trial.status !== 'rejected' && MEMORY.of(trial) > run.limits.peak_reserved;
  const notes = [
    otherObjectives().length > 1 && 'The line is the front of these two alone, and the search had three objectives.',
    lacking && `Not shown: ${plural(lacking, 'trial')} for which one of the two is unknown.`,
    [across, along].includes(MEMORY) &&
      run.trials.some(isBeyond) &&
      'Peaks are without a limit. A trial beyond it can still fit, since the allocator then gives back its cache.',
  ];
  return notes.filter(Boolean).join(' ');
}
