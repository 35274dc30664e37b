// A field that holds the id of a trial. Until someone picks one, it follows `usual()` as the run grows.

import { byId, html } from './dom.js';
import { run, trialOf } from './run.js';

export function trialPicker(id, usual, onchange) {
  const input = byId(id);
  const problem = html('span', { id: `${id}-problem`, class: 'bad', role: 'status' });
  input.parentElement.after(problem);
  const complain = (text) => {
    input.setCustomValidity(text);
    problem.textContent = text;
  };
  let picked;
  let current;
  const pick = (trialId) => {
    picked = trialId;
    onchange();
  };
  input.addEventListener('input', () => {
    const exists = Boolean(trialOf(input.valueAsNumber));
    const known = `Its trials are ${input.min} to ${input.max}.`;
    complain(exists || !input.value ? '' : `This run has no trial ${input.value}. ${known}`);
    if (exists) pick(input.valueAsNumber);
  });
  // During a search, a reader who has begun to use the section keeps its trial, even when a better one arrives.
  input.closest('section').addEventListener('focusin', () => {
    if (run.following) picked ??= current?.id;
  });
  const trial = () => {
    current = trialOf(picked) ?? usual();
    [input.min, input.max] = [run.trials[0].id, run.trials.at(-1).id];
    if (document.activeElement !== input) {
      input.value = current.id;
      complain('');
    }
    return current;
  };
  return { pick, trial };
}
