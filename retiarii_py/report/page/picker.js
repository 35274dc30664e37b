// A field that holds the id of a trial. Until someone picks one, it follows `usual()` as the run grows.

import { byId } from './dom.js';
import { run, trialOf } from './run.js';

export function trialPicker(id, usual, onchange) {
  const input = byId(id);
  let picked;
  const pick = (trialId) => {
    picked = trialId;
    onchange();
  };
  input.addEventListener('input', () => {
    const exists = Boolean(trialOf(input.valueAsNumber));
    input.setCustomValidity(exists ? '' : 'This run has no such trial.');
    if (exists) pick(input.valueAsNumber);
  });
  const trial = () => {
    const current = trialOf(picked) ?? usual();
    [input.min, input.max] = [run.trials[0].id, run.trials.at(-1).id];
    if (document.activeElement !== input) {
      input.value = current.id;
      input.setCustomValidity('');
    }
    return current;
  };
  return { pick, trial };
}
