// The numbers that trials have: the metric, costs, measures, and the entries of a dict result.
//
// A quantity has the `field` that Python calls it, a `name` for people, `of(trial)`, `write(value)`, a `scale` for an
// axis, and a `sign` that is 1 if more is better.

import { bytes, byteScale, count, countScale, decimal, plainScale, shortTime, timeScale } from './format.js';

const LOWER_IS_BETTER = /loss|err|perplexity|ppl|mse|mae|nll|time|latency|seconds|memory|size|cost/i;

const valueNamed = (field) => (holder) =>
  holder?.values && Object.hasOwn(holder.values, field) ? holder.values[field] : undefined;

/** In the order of a trial's `cost`. A trial that has none may still have counted its parameters. */
const COSTS = [
  { field: 'peak_allocated', name: 'Allocated memory', write: bytes, scale: byteScale },
  { field: 'peak_reserved', name: 'Memory', write: bytes, scale: byteScale },
  { field: 'params', name: 'Parameters', write: count, scale: countScale },
  { field: 'flops', name: 'FLOPs', write: count, scale: countScale },
].map((cost, place) => {
  const counted = valueNamed(cost.field);
  return { ...cost, sign: -1, of: (holder) => holder?.cost?.[place] ?? counted(holder) };
});
export const [ALLOCATED, MEMORY, PARAMS, FLOPS] = COSTS;

const IN_SECONDS = { write: shortTime, scale: timeScale };
const UNITLESS = { write: decimal, scale: plainScale };
const STEP_TIME = { field: 'step_time', name: 'Step time', sign: -1, of: valueNamed('step_time'), ...IN_SECONDS };

/** The metric, and then each quantity that some trial has. Only an objective says which way it is better. */
export function quantitiesOf({ trials, measures, objectives, rankedEntry }, sign) {
  const costs = [MEMORY, ALLOCATED, PARAMS, FLOPS, STEP_TIME].map((cost) =>
    objectives[cost.field] === 'maximize' ? { ...cost, sign: 1 } : cost,
  );
  const names = new Set([...Object.keys(measures), ...trials.flatMap((trial) => Object.keys(trial.values ?? {}))]);
  const named = [...names]
    .filter((field) => field !== rankedEntry && !costs.some((cost) => cost.field === field))
    .map((field) => {
      const isMeasure = Object.hasOwn(measures, field);
      const isTime = measures[field] === 'seconds';
      const guess = isMeasure || LOWER_IS_BETTER.test(field) ? -1 : 1;
      const given = Object.hasOwn(objectives, field) && (objectives[field] === 'maximize' ? 1 : -1);
      const direction = { sign: given || guess, isGuessed: !given && !isTime };
      const units = isTime ? IN_SECONDS : UNITLESS;
      return { field, name: field, of: valueNamed(field), isMeasure, ...direction, ...units };
    });
  const naming = { field: rankedEntry ?? 'default', name: rankedEntry ?? 'Metric' };
  const metric = { ...naming, of: (trial) => trial.metric, sign, ...UNITLESS };
  return [metric, ...[...costs, ...named].filter(({ of }) => trials.some((trial) => of(trial) !== undefined))];
}

/** The bounds on a quantity, each as `{ at, text }`. */
export function limitsOn({ field, write }, { lowerLimits, limits }) {
  return Object.entries({ 'lower limit': lowerLimits, limit: limits })
    .filter(([, bounds]) => Object.hasOwn(bounds, field))
    .map(([noun, bounds]) => ({ at: bounds[field], text: `${noun} ${write(bounds[field])}` }));
}

export const limitText = (quantity, content) =>
  limitsOn(quantity, content)
    .map(({ text }) => text)
    .join(' · ');
