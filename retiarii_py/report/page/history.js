// The steps from the space to a trial. Choices not yet decided are at their first candidate.

import { frameOf, hasGraph, stepFrameOf } from './pictures.js';
import { ancestry, mutationsOf, run, sampleOf } from './run.js';

/**
 * Step 0 is the space, and each later one a mutation: its `owner` set `label` from option `from` to `to`. A step has
 * its `sample` and, where they are known, its stored `frame`, its `cost`, and the `trial` that trained it.
 */
export function stepsTo(trial) {
  const line = ancestry(trial);
  const decided = new Map(
    run.labels.map((label, number) => [number, label.first]).filter(([, first]) => first !== undefined),
  );
  const step = (owner, count, complete, change = {}) => {
    const sample = complete ? sampleOf(owner) : inUse(decided, owner);
    const same = complete ? owner : trialWith(sample);
    const frames = [!complete && stepFrameOf(owner, count), same && frameOf(same)].filter(Boolean);
    const frame = frames.find(hasGraph) ?? frames[0];
    return {
      owner,
      count,
      isBetween: !complete,
      sample,
      frame,
      trial: same,
      cost: same?.cost ?? frame?.cost,
      metric: same?.metric,
      ...change,
    };
  };
  const steps = [step(line[0], 0, false)];
  let count = 0;
  for (const owner of line) {
    const mutations = mutationsOf(owner);
    mutations.forEach(([label, to], place) => {
      const from = decided.get(label);
      decided.set(label, to);
      steps.push(step(owner, ++count, place === mutations.length - 1, { label, from, to }));
    });
    if (mutations.length === 0) steps.push(step(owner, count, true));
  }
  return steps;
}

export const labelNumber = (name) =>
  (run.numbers ??= new Map(run.labels.map((label, number) => [label.name, number]))).get(name);

/** The decided labels whose conditions hold. Where only the user's code could tell, the owner's sample does. */
function inUse(decided, owner) {
  const owned = sampleOf(owner);
  const holds = (guard, label) => {
    const subject = labelNumber(guard.labels[0]);
    if (guard.index !== undefined) return decided.get(subject) === guard.index;
    const depth = guard.formula.match(/^(.+) > (\d+)$/);
    if (!depth || depth[1] !== guard.labels[0]) return owned.has(label);
    return Number(run.labels[subject].options[decided.get(subject)]) > Number(depth[2]);
  };
  const used = ([label]) => {
    const { when } = run.labels[label];
    if (!when) return owned.has(label);
    return when.length === 0 || when.some((guards) => guards.every((guard) => holds(guard, label)));
  };
  return new Map([...decided].filter(used));
}

/** A trial with this sample. Samples are first told apart by a sum that does not depend on their order. */
function trialWith(sample) {
  const mixed = (label, option) => Math.imul(label * 7919 + option + 1, 0x9e3779b1 + 2 * option * (label + 1)) >>> 3;
  if (!run.bySum) {
    run.bySum = new Map();
    for (const trial of run.trials) {
      let sum = 0;
      for (let at = 0; at < trial.sample.length; at += 2) sum += mixed(trial.sample[at], trial.sample[at + 1]);
      if (run.bySum.get(sum)?.metric === undefined) run.bySum.set(sum, trial);
    }
  }
  const found = run.bySum.get([...sample].reduce((sum, [label, option]) => sum + mixed(label, option), 0));
  const equal =
    found?.sample.length === 2 * sample.size &&
    [...sampleOf(found)].every(([label, option]) => sample.get(label) === option);
  return equal ? found : undefined;
}
