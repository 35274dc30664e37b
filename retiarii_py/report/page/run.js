// The run that `content.py` wrote, and questions about it.

import { bytes, count, decimal } from './format.js';
import { MEMORY, PARAMS, quantitiesOf } from './quantities.js';

export let run;

export const STATUSES = ['succeeded', 'pruned', 'paused', 'failed', 'rejected', 'running', 'unfinished'];

/** A trial counts as running only while the page hears from a search that is. Otherwise it is unfinished. */
export function setRun(content, isFollowed) {
  const following = content.live && isFollowed;
  const trials = content.trials.map((trial) =>
    trial.status === 'running' && !following ? { ...trial, status: 'unfinished' } : trial,
  );
  const trialsById = new Map(trials.map((trial) => [trial.id, trial]));
  const ranked = content.ranking.map((id) => trialsById.get(id));
  const sign = content.optimizeMode === 'minimize' ? -1 : 1;
  const profiled = trials.some((trial) => trial.cost) || Object.keys(content.drawings.pictures).length > 0;
  const [metric, ...quantities] = quantitiesOf(content, sign);
  run = { ...content, following, trials, profiled, trialsById, ranked, best: ranked[0], sign, metric, quantities };
}

/** The trials that succeeded and that no other beats in all of `quantities`, from the best in the first on. */
export function frontOf(quantities, signOf = (quantity) => quantity.sign) {
  const order = (a, b) => b.gains.map((gain, at) => gain - a.gains[at]).find(Boolean) ?? 0;
  const beats = (a, b) => a.gains.every((gain, at) => gain >= b.gains[at]);
  const known = run.ranked
    .map((trial) => ({ trial, gains: quantities.map((quantity) => signOf(quantity) * quantity.of(trial)) }))
    .filter(({ gains }) => !gains.some(Number.isNaN));
  const front = [];
  for (const each of known.sort(order)) {
    const isTie = front.length > 0 && order(front.at(-1), each) === 0;
    if (isTie || !front.findLast((other) => beats(other, each))) front.push(each);
  }
  return front.map(({ trial }) => trial);
}

/** What the search traded against the metric, if anything. */
export const otherObjectives = () =>
  Object.keys(run.objectives).flatMap((name) => run.quantities.filter(({ field }) => field === name));

/** The front of the search's objectives or, if it had none but the metric, of that and memory. It is the export's. */
export function mainFront() {
  const others = otherObjectives();
  return (run.mainFront ??= new Set(frontOf([run.metric, ...(others.length ? others : [MEMORY])])));
}

/** A one-shot search may end in a single trial, which is no progress or lineage to chart. */
export const hasCourse = () => run.trials.length > (run.oneShot ? 1 : 0);

export const trialOf = (id) => run.trialsById.get(id);
export const parentOf = (trial) => (trial.parent < trial.id ? trialOf(trial.parent) : undefined);
export const withStatus = (status) => run.trials.filter((trial) => trial.status === status);
export const errorOf = (trial) => run.errors[trial.error] ?? '';
export const causeOf = (trial) => run.causes[trial.error] ?? '';

export function ancestry(trial) {
  const line = [];
  for (let each = trial; each; each = parentOf(each)) line.push(each);
  return line.reverse();
}

/** `[label, option]` pairs from a flat list. Both are positions in `run.labels`. */
export const pairs = (flat) => Array.from({ length: flat.length / 2 }, (_, at) => [flat[2 * at], flat[2 * at + 1]]);
export const sampleOf = (trial) => new Map(pairs(trial.sample));
export const mutationsOf = (trial) => pairs(trial.mutations ?? trial.sample);
export const optionText = (label, option) => run.labels[label].options[option];
export const choiceText = ([label, option]) => `${run.labels[label].name}=${optionText(label, option)}`;
export const sampleText = (trial) => (trial.sampleText ??= pairs(trial.sample).map(choiceText).join(', '));

/** Python that builds the trial's network, where the space's class or the experiment is defined. */
export function codeOf(trial) {
  const entry = ([label, option]) => `${run.labels[label].literal}: ${run.labels[label].literals[option]}`;
  const sample = `{${pairs(trial.sample).map(entry).join(', ')}}`;
  if (!run.constructorCall)
    return `# exp is your RetiariiExperiment, run or not: it has the base model and the mutators.\nmodel = exp.space.build(${sample})`;
  return `from retiarii_py import fixed_arch\n\nwith fixed_arch(${sample}):\n    model = ${run.constructorCall}`;
}

/** The metric, with the status unless that is the plain one: a trial that stopped early has only its latest result. */
export function resultText(trial) {
  if (trial.metric === undefined) return trial.status;
  return trial.status === 'succeeded' ? decimal(trial.metric) : `${decimal(trial.metric)} (${trial.status})`;
}

export function hoverText(trial) {
  const lines = [
    `<b>Trial ${trial.id}</b>: ${resultText(trial)}`,
    trial.cost && `${bytes(MEMORY.of(trial))}, ${count(PARAMS.of(trial))} parameters`,
    trial.plan && 'checkpointed',
    trial.origin && 'from another run',
  ];
  return lines.filter(Boolean).join('<br>');
}

/** The metric below which a `share` of the finished trials lie, counted from the best. */
export const metricAt = (share) => run.ranked[Math.round(share * (run.ranked.length - 1))].metric;

/** The class that colours a change: a lower cost is good, and a metric follows the run's direction. */
export const toneOf = (change, sign = -1) => (change * sign > 0 ? 'good' : 'bad');
