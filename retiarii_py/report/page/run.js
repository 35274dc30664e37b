// The run that `content.py` wrote, and questions about it.

import { bytes, byteScale, count, countScale, decimal } from './format.js';

export let run;

/** In the order of a trial's `cost`. */
export const COSTS = [
  { field: 'peak_allocated', name: 'Allocated memory', write: bytes, scale: byteScale },
  { field: 'peak_reserved', name: 'Memory', write: bytes, scale: byteScale },
  { field: 'params', name: 'Parameters', write: count, scale: countScale },
  { field: 'flops', name: 'FLOPs', write: count, scale: countScale },
].map((cost, place) => ({ ...cost, place, of: (holder) => holder?.cost?.[place] }));
export const [ALLOCATED, MEMORY, PARAMS, FLOPS] = COSTS;

export const STATUSES = ['succeeded', 'pruned', 'failed', 'rejected', 'running'];

export function setRun(content) {
  const trialsById = new Map(content.trials.map((trial) => [trial.id, trial]));
  const ranked = content.ranking.map((id) => trialsById.get(id));
  const sign = content.optimize_mode === 'minimize' ? -1 : 1;
  const profiled = content.trials.some((trial) => trial.cost) || content.drawings.frames.length > 0;
  run = { ...content, profiled, trialsById, ranked, best: ranked[0], sign, limits: content.limits ?? {} };
}

/** A one-shot search may end in a single trial, which is no progress or lineage to chart. */
export const hasCourse = () => run.trials.length > (run.oneShot ? 1 : 0);

export const trialOf = (id) => run.trialsById.get(id);
export const parentOf = (trial) => (trial.parent < trial.id ? trialOf(trial.parent) : undefined);
export const withStatus = (status) => run.trials.filter((trial) => trial.status === status);
export const errorOf = (trial) => run.errors[trial.error] ?? '';
export const causeOf = (trial) => errorOf(trial).trim().split('\n').at(-1);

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

export function fixedArchLine(trial) {
  const entry = ([label, option]) => `${run.labels[label].literal}: ${run.labels[label].literals[option]}`;
  return `with fixed_arch({${pairs(trial.sample).map(entry).join(', ')}}):`;
}

export function hoverText(trial) {
  const result = trial.metric === undefined ? trial.status : decimal(trial.metric);
  const cost = trial.cost ? `<br>${bytes(MEMORY.of(trial))}, ${count(PARAMS.of(trial))} parameters` : '';
  return `<b>Trial ${trial.id}</b>: ${result}${cost}${trial.plan ? '<br>checkpointed' : ''}`;
}

/** The stored network after `steps` mutations of the trial's history, or after all of them. */
export function frameOf(trial, steps = ancestry(trial).reduce((sum, each) => sum + mutationsOf(each).length, 0)) {
  return run.drawings.frames[run.drawings.trials[trial.id]?.frames[steps]];
}

export const timelineOf = (trial) => run.drawings.trials[trial.id]?.timeline;

/** The metric below which a `share` of the finished trials lie, counted from the best. */
export const metricAt = (share) => run.ranked[Math.round(share * (run.ranked.length - 1))].metric;

/** The class that colours a change: a lower cost is good, and a metric follows the run's direction. */
export const toneOf = (change, sign = -1) => (change * sign > 0 ? 'good' : 'bad');
