// Two trials side by side.

import { byId, goTo, html, refill } from './dom.js';
import { NONE, bytes, decimal, duration, percent, signed } from './format.js';
import { NetworkFigure } from './network.js';
import { trialPicker } from './picker.js';
import { frameOf, hasGraph } from './pictures.js';
import { mainFront, optionText, run, sampleOf, toneOf } from './run.js';

const comparedFigures = [new NetworkFigure('first-network'), new NetworkFigure('second-network')];
const firstPicker = trialPicker('compare-first', () => run.best ?? run.trials[0], drawComparison);
const secondPicker = trialPicker('compare-second', usualRival, drawComparison);

document.addEventListener('compare', ({ detail }) => {
  secondPicker.pick(detail);
  goTo('compare');
});

/** The next on the Pareto front, or else the runner-up. */
function usualRival() {
  const first = firstPicker.trial();
  return [...mainFront(), ...run.ranked.slice(0, 2), ...run.trials.slice(0, 2)].find((each) => each !== first);
}

export function drawComparison() {
  byId('compare').hidden = run.trials.length < 2;
  if (run.trials.length < 2) return;
  const trials = [firstPicker.trial(), secondPicker.trial()];
  const head = html(
    'tr',
    {},
    html('td'),
    trials.map((trial) => html('th', { scope: 'col' }, `Trial ${trial.id}`)),
    html('th', { scope: 'col' }, 'Change'),
  );
  refill(
    byId('differences'),
    html('table', {}, html('thead', {}, head), html('tbody', {}, figureRows(trials), choiceRows(trials))),
  );
  // Both are drawn the same way, so that their differences can be marked.
  const frames = trials.map((trial) => frameOf(trial));
  const view = frames.filter(hasGraph).length === 1 ? 'choices' : 'folded';
  const sides = trials.map((trial, side) => ({ owner: trial, sample: sampleOf(trial), frame: frames[side] }));
  sides.forEach((shown, side) =>
    comparedFigures[side].draw(
      {
        shown,
        other: sides[1 - side],
        otherName: `trial ${trials[1 - side].id}`,
        title: `Trial ${shown.owner.id}`,
        view,
      },
      trials.map((trial) => trial.id).join(),
    ),
  );
}

const comparisonRow = (name, cells, last, attributes = {}) =>
  html(
    'tr',
    attributes,
    html('th', { scope: 'row' }, name),
    cells.map((cell) => html('td', {}, cell)),
    html('td', {}, last),
  );

function figureRows(trials) {
  const measures = [
    run.metric,
    ...run.quantities,
    { name: 'Measured memory', of: (trial) => trial.measured?.peak_reserved, write: bytes },
    { name: 'Recomputation', of: (trial) => trial.plan?.extra_flops, write: percent },
    { name: 'Time', of: (trial) => trial.seconds, write: duration },
  ];
  const rows = measures.map(({ name, of, write, sign, isGuessed }) => {
    const values = trials.map(of);
    const change = values[1] - values[0];
    const amount = signed(change, write === decimal ? (gap) => decimal(gap, 3) : write);
    const isVisible = change && parseFloat(write(Math.abs(change))) !== 0;
    const verdict = isVisible ? html('span', { class: !isGuessed && toneOf(change, sign) }, amount) : '';
    return (
      values.some((value) => value !== undefined) &&
      comparisonRow(
        name,
        values.map((value) => (value === undefined ? NONE : write(value))),
        verdict,
      )
    );
  });
  return [
    comparisonRow(
      'Status',
      trials.map((trial) => trial.status),
      '',
    ),
    rows,
  ];
}

/** The choices that differ come first. */
function choiceRows(trials) {
  const samples = trials.map(sampleOf);
  const differs = (label) => samples[0].get(label) !== samples[1].get(label);
  const labels = [...new Set(samples.flatMap((sample) => [...sample.keys()]))].sort((a, b) => differs(b) - differs(a));
  return labels.map((label) => {
    const cells = samples.map((sample) => (sample.has(label) ? optionText(label, sample.get(label)) : NONE));
    return comparisonRow(run.labels[label].name, cells, differs(label) ? 'differs' : '', {
      class: differs(label) ? 'choice differs' : 'choice',
    });
  });
}
