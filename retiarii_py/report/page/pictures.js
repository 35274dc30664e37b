// The stored pictures of trials and of the steps between them, and why one is missing. `gallery.py` has their form.

import { causeOf, run } from './run.js';

/** The stored network of a trial. */
export const frameOf = (trial) => run.drawings.pictures[trial.id];

/** The stored network after `count` mutations of the trial's history, short of the last. All begin alike. */
export function stepFrameOf(trial, count) {
  const { steps } = run.drawings;
  return steps[trial.id]?.[count] ?? (count === 0 ? Object.values(steps).find((each) => each[0])?.[0] : undefined);
}

/** A large page has every frame, but not all of their blocks. */
export const hasGraph = (frame) => frame?.graph in run.drawings.blocks;

/** The operations of a frame, in order. Each one's `back` counts the way back to its inputs. */
export function nodesOf(frame) {
  const nodes = [];
  const visit = (parts, names, classes) => {
    for (let at = 0; at < parts.length; at += 2) {
      const block = run.drawings.blocks[parts[at + 1]];
      if (block.length === 2) visit(block[1], [...names, parts[at]], [...classes, block[0]]);
      else {
        const [kind, name, settings, shapes, kept, flops, params, back] = block;
        nodes.push({ kind, name, settings, path: names.join('.'), classes, shapes, kept, flops, params, back });
      }
    }
  };
  visit(run.drawings.blocks[frame.graph][1], [], []);
  return nodes;
}

/** A trial's memory over a step, with a number for each position in every series. */
export function timelineOf(trial) {
  const stored = run.drawings.blocks[frameOf(trial)?.timeline];
  if (!stored) return undefined;
  const spread = (series) => (Array.isArray(series) ? series : stored.position.map(() => series));
  const kinds = Object.entries(stored.kinds).map(([kind, series]) => [kind, spread(series)]);
  return { ...stored, reserved: spread(stored.reserved), kinds: Object.fromEntries(kinds) };
}

/** Why the page lacks the `part`, 'graph' or 'timeline', of a trial or of a step on the way to it, and what to do. */
export function whyNoPicture(trial, frame, part, isStep = false) {
  const call = `exp.report(trials=[${trial.id}])`;
  const inScript = `${call} after exp.run(config) or exp.resume(directory) in the search's own script`;
  if (frame?.[part] !== undefined)
    return `It is left out to keep this page small. To have it, run: retiarii report DIRECTORY --trials ${trial.id}`;
  if (frame?.problem) return `The network could not be drawn. ${frame.problem}`;
  if (!isStep && !trial.cost && trial.unknownCost) return `The network could not be profiled. ${trial.unknownCost}`;
  if (!run.profiled) {
    const meanwhile = `For this run, then call exp.resume(directory, config) and ${call}.`;
    return `The search profiles no candidate. To have a picture of each, set config.profiler = RunProfiler(). ${meanwhile}`;
  }
  if (isStep && run.following) return 'The steps between trials are drawn when the search ends.';
  if (isStep)
    return `When a search ends, steps are drawn for a while, those to the best trials first. For these, call ${inScript}.`;
  if (trial.status === 'rejected' && !trial.cost) return `It was rejected without a profile. ${causeOf(trial)}`;
  const reason = trial.origin ? 'It comes from another run.' : 'It was not drawn during the search.';
  return `${reason} To draw it, call ${inScript}.`;
}
