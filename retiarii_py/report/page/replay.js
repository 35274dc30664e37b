// The player that walks from the space to one trial, a mutation at a time.

import { button, byId, colour, goTo, html, refill, tile } from './dom.js';
import { blank, chart, cursorAt, wholeTicks } from './figures.js';
import { NONE, bytes, count, decimal, literally, shortened, signed } from './format.js';
import { stepsTo } from './history.js';
import { drawMemory, drawModuleTimes } from './memory.js';
import { NetworkFigure } from './network.js';
import { trialPicker } from './picker.js';
import { hasGraph } from './pictures.js';
import { Player } from './player.js';
import { FLOPS, MEMORY, PARAMS } from './quantities.js';
import { optionText, resultText, run, toneOf } from './run.js';

const METRIC = { of: (step) => step?.metric, write: decimal };
const nameOf = (measure) => measure.name ?? run.metric.name;

const architecture = new NetworkFigure('architecture');
const stepPlayer = new Player(byId('step-player'), 'Step', showStep);
const replayed = trialPicker('replay-trial', () => run.best ?? run.trials[0], drawReplay);
let steps = [];

byId('replay-best').addEventListener('click', () => replayed.pick(undefined));
byId('architecture-view').addEventListener('change', () => {
  architecture.toggled.clear();
  showStep(stepPlayer.position);
});
document.addEventListener('replay', ({ detail }) => {
  replayed.pick(detail);
  goTo('replay');
});

export function drawReplay() {
  byId('replay').hidden = run.trials.length === 0;
  if (run.trials.length === 0) return;
  const trial = replayed.trial();
  const isAnother = steps.at(-1)?.owner.id !== trial.id;
  steps = stepsTo(trial);
  byId('replay-best').disabled = !run.best;
  byId('stage').classList.toggle('brief', !run.profiled && run.labels.length < 12);
  refill(byId('steps'), steps.map(stepEntry));
  drawMemory(trial);
  drawModuleTimes(trial);
  stepPlayer.load(steps.length, isAnother);
}

function changeText({ label, from, to }, position) {
  if (position === 0) return 'Every choice at its first candidate';
  if (label === undefined) return 'No change';
  const [before, after] = [from, to].map((option) => option !== undefined && shortened(optionText(label, option), 60));
  const { name } = run.labels[label];
  if (from === to) return `${name} stays ${after}`;
  return from === undefined ? `${name}: ${after}` : `${name}: ${before} → ${after}`;
}

function stepEntry(step, position) {
  const { owner } = step;
  const opens = position === 1 || (position > 1 && steps[position - 1].owner !== owner);
  const changes = [
    [MEMORY, bytes, ''],
    [PARAMS, count, ' parameters'],
  ].flatMap(([cost, write, noun]) => {
    const change = cost.of(step) - cost.of(steps[position - 1]);
    return change ? [signed(change, write) + noun] : [];
  });
  if (owner.plan && step.trial === owner) changes.push('with checkpointing');
  const content = [
    html('span', {}, step.count),
    html('span', {}, changeText(step, position)),
    changes.length > 0 && html('small', {}, changes.join(', ')),
  ];
  return html(
    'li',
    {},
    opens &&
      html(
        'div',
        { class: 'owner' },
        html('span', {}, `Trial ${owner.id}`, owner.plan && html('span', { class: 'badge plan' }, 'checkpointed')),
        html('span', {}, resultText(owner)),
      ),
    button(content, () => stepPlayer.seek(position), { 'data-key': position, tabindex: -1 }),
  );
}

function showStep(position) {
  const step = steps[position];
  const list = byId('steps');
  list.querySelector('[aria-current]')?.removeAttribute('aria-current');
  const entry = list.children[position];
  entry.lastChild.setAttribute('aria-current', 'step');
  refill(
    byId('step-figures'),
    [METRIC, MEMORY, PARAMS, FLOPS].map((measure) => stepTile(measure, position)),
  );
  if (entry.offsetTop < list.scrollTop || entry.offsetTop + entry.offsetHeight > list.scrollTop + list.clientHeight) {
    list.scrollTop = entry.offsetTop - list.clientHeight / 2;
  }
  const view = hasGraph(step.frame) ? byId('architecture-view').value : 'folded';
  const key = `${step.owner.id} ${position} ${view}`;
  byId('architecture-view').hidden = !hasGraph(step.frame);
  // A graph is compared with the last one before it, which is further back if the steps between were not drawn.
  const lastDrawn = steps.slice(0, position).findLastIndex((each) => hasGraph(each.frame));
  const earlier = hasGraph(step.frame) && view !== 'choices' && lastDrawn >= 0 ? lastDrawn : position - 1;
  architecture.draw(
    {
      shown: step,
      other: steps[earlier],
      otherName: earlier === position - 1 ? 'the step before' : `step ${steps[earlier].count}`,
      showsRemoved: true,
      touched: step.label,
      title: changeText(step, position),
      view,
    },
    key,
  );
  drawJourney(position);
  return `Step ${step.count} of ${steps.at(-1).count}`;
}

/** A figure of this step, and its change since the last step where it is known. */
function stepTile(measure, position) {
  const value = measure.of(steps[position]);
  const { trial } = steps[position];
  if (value === undefined) {
    const noCost = trial?.unknownCost ? 'unknown' : 'not profiled';
    return tile(nameOf(measure), NONE, measure === METRIC ? (trial?.status ?? 'not trained') : noCost);
  }
  if (measure === METRIC && trial.status !== 'succeeded')
    return tile(nameOf(measure), measure.write(value), trial.status);
  const since = steps.slice(0, position).findLastIndex((step) => measure.of(step) !== undefined);
  if (since < 0) return tile(nameOf(measure), measure.write(value));
  const change = value - measure.of(steps[since]);
  const amount = change ? signed(change, measure === METRIC ? (gap) => decimal(gap, 3) : measure.write) : 'the same';
  const remark = since === position - 1 ? amount : `${amount} since step\u00a0${steps[since].count}`;
  return tile(
    nameOf(measure),
    measure.write(value),
    remark,
    change ? toneOf(change, measure === METRIC ? run.sign : -1) : null,
  );
}

function drawJourney(position) {
  const known = (measure) => steps.map((step, at) => [at, measure.of(step)]).filter(([, value]) => value !== undefined);
  const panels = [METRIC, MEMORY, PARAMS].filter((measure) => known(measure).length > 1);
  if (panels.length === 0) return blank('journey', 'A chart of the steps needs the metric or the cost of two of them.');
  const layout = {
    xaxis: {
      title: 'Step',
      range: [-0.4, steps.length - 0.6],
      anchor: panels.length > 1 ? `y${panels.length}` : 'y',
      showgrid: false,
      fixedrange: true,
      ...wholeTicks(steps.length),
    },
    shapes: [cursorAt(position)],
    showlegend: false,
    margin: { l: 64, r: 16, t: 4, b: 40 },
    uirevision: steps.at(-1).owner.id,
  };
  const traces = panels.map((measure, place) => {
    const points = known(measure);
    const { divisor, unit } = measure.scale?.(points.at(-1)[1]) ?? { divisor: 1, unit: '' };
    const suffix = place ? place + 1 : '';
    const domain = [1 - (place + 0.8) / panels.length, 1 - place / panels.length];
    layout[`yaxis${suffix}`] = {
      title: measure === PARAMS ? 'Params' : literally(nameOf(measure)),
      domain,
      nticks: 3,
      ticksuffix: unit,
      fixedrange: true,
    };
    return {
      x: points.map(([at]) => at),
      y: points.map(([, value]) => value / divisor),
      text: points.map(([, value]) => measure.write(value)),
      yaxis: `y${suffix}`,
      hoverinfo: 'text',
      mode: 'lines+markers',
      marker: { size: steps.length > 60 ? 3 : 6 },
      line: { color: colour('accent'), width: 1.5 },
    };
  });
  chart('journey', traces, layout, { height: 236, onclick: (point) => stepPlayer.seek(point.x) });
}
