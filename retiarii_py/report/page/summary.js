// The top and the foot of the page: what the run is, what it found, and why trials failed.

import { byId, groupBy, html, refill, reused, tile } from './dom.js';
import { NONE, bytes, count, decimal, duration, moment, plural, whole } from './format.js';
import { FLOPS, MEMORY, PARAMS, limitText } from './quantities.js';
import { STATUSES, causeOf, errorOf, run, withStatus } from './run.js';

const MOST_MEASURE_TILES = 3;
const MOST_CAUSES = 6;
const AMOUNT = /\d+([.,]\d+)*( ?([KMGT](iB)?|B|bytes|[mu]?s)\b)?/g;

export function drawSummary() {
  document.title = `${run.name} · search report`;
  byId('name').textContent = run.name;
  byId('origin').textContent = `${run.model?.class} · ${run.strategy} · ${moment(run.created)}`;
  for (const name of document.querySelectorAll('.metric-name')) name.textContent = run.metric.name;
  refill(byId('summary'), bestTiles(), tallyTile(), timeTile());
  refill(
    byId('changes'),
    run.changes.map((change) => reused(byId('changes'), change, () => changeNotice(change))),
  );
  byId('state').textContent = stateText();
  const versions = Object.entries(run.versions ?? {}).map(([name, version]) => `${name} ${version}`);
  const commit = run.git ? [`commit ${run.git.commit.slice(0, 12)}${run.git.dirty ? ' with changes' : ''}`] : [];
  byId('provenance').textContent = [run.folder, `seed ${run.seed}`, ...commit, ...versions].join(' · ');
}

function changeNotice({ after_trial: last, differences }) {
  const warning = `The evaluator or the code changed after trial ${last}, so later results may not be comparable.`;
  return html('div', { class: 'notice' }, warning, html('pre', { tabindex: 0 }, differences.join('\n')));
}

function bestTiles() {
  const { best } = run;
  const direction = `${run.sign > 0 ? 'higher' : 'lower'} is better`;
  const name = `Best ${run.rankedEntry ?? 'metric'}`;
  if (!best) return tile(name, NONE, direction);
  const which = best.origin ? `trial ${best.id}, from another run` : `trial ${best.id}`;
  const measures = run.quantities.filter((each) => each.isMeasure && each.of(best) !== undefined);
  return [
    tile(name, decimal(best.metric), `${which} · ${direction}`),
    costTiles(best),
    measures
      .slice(0, MOST_MEASURE_TILES)
      .map((measure) => tile(`Its ${measure.name}`, measure.write(measure.of(best)), limitText(measure, run))),
  ];
}

function costTiles(best) {
  if (!best.cost) return best.unknownCost && tile('Its GPU memory', 'Unknown', 'its row in the table says why');
  const { limits } = run;
  const predicted = MEMORY.of(best) > limits.peak_reserved ? 'predicted without a limit' : 'predicted';
  const remarks = [
    best.measured ? `measured ${bytes(best.measured.peak_reserved)}` : predicted,
    limits.peak_reserved && `fits ${bytes(limits.peak_reserved)}`,
    best.plan && 'checkpointed',
  ];
  return [
    tile('Its GPU memory', bytes(MEMORY.of(best)), remarks.filter(Boolean).join(' · ')),
    tile('Its parameters', count(PARAMS.of(best)), `${count(FLOPS.of(best))} FLOPs forward`),
  ];
}

function tallyTile() {
  const own = ownTrials();
  const counts = STATUSES.map((status) => [own.filter((trial) => trial.status === status).length, status]);
  counts.push([run.trials.length - own.length, 'from another run']);
  const parts = counts.filter(([amount]) => amount).map(([amount, kind]) => `${whole(amount)}\u00a0${kind}`);
  return tile('Trials', whole(run.trials.length), parts.join(' · '));
}

/** Those of other runs used none of this one's time or budget. */
const ownTrials = () => run.trials.filter((trial) => !trial.origin);

function timeTile() {
  const timed = ownTrials().filter((trial) => trial.seconds !== undefined);
  const total = timed.reduce((sum, trial) => sum + trial.seconds, 0);
  return timed.length > 0 && tile('Time in trials', duration(total), `${duration(total / timed.length)} each`);
}

function budgetText() {
  const done = ownTrials().filter((trial) => ['succeeded', 'pruned', 'failed'].includes(trial.status)).length;
  const steps = ownTrials().reduce((sum, trial) => sum + (trial.reports ?? 0), 0);
  const parts = [
    run.budget && `${whole(done)} of ${plural(run.budget, 'trial')}`,
    run.stepBudget && `${whole(steps)} of ${plural(run.stepBudget, 'step')}`,
  ].filter(Boolean);
  return parts.length ? `: ${parts.join(' and ')} done` : '';
}

function stateText() {
  if (run.following) return `The search is running${budgetText()}.`;
  if (run.live && run.written)
    return `Written on ${moment(run.written)}, before the search had ended${budgetText()}. retiarii report DIR writes it anew.`;
  if (run.live)
    return 'The server does not answer, so this may be out of date. retiarii view DIR serves the run again.';
  const ending = run.ending?.split('\n')[0] ?? 'The search stopped before its end. exp.resume(directory) continues it.';
  if (run.trials.length === 0) return `This run has no trials. ${ending}`;
  return run.best ? ending : `No trial has succeeded. ${ending}`;
}

/** Failures by cause, the commonest first. They lead the page when nothing succeeded, and rejections then count too. */
export function drawFailures() {
  const section = byId('failures');
  const failed = [...withStatus('failed'), ...(run.best ? [] : withStatus('rejected'))];
  section.hidden = failed.length === 0;
  const follower = byId(run.best ? 'trials' : 'settling');
  const isBeingRead = section.contains(document.activeElement); // a move would take the focus
  if (section.nextElementSibling !== follower && !isBeingRead) follower.before(section);
  const kindOf = (trial) => causeOf(trial).replace(AMOUNT, '#');
  const causes = [...groupBy(failed, kindOf).values()].sort((a, b) => b.length - a.length);
  const more = causes.length - MOST_CAUSES;
  const list = byId('causes');
  const entries = causes.slice(0, MOST_CAUSES).map((trials, place) => {
    const [first] = trials;
    const entry = reused(list, [first.id, errorOf(first)], () => causeEntry(first, place === 0 && !run.best));
    const others = trials.length > 1 ? `; the table has the other ${whole(trials.length - 1)}` : '';
    entry.querySelector('b').textContent = `${whole(trials.length)} ${first.status}`;
    entry.querySelector('p').textContent = `This is trial ${first.id}${others}.`;
    return entry;
  });
  // While one is open they keep their order, since an element that is moved loses its scroll position.
  const earlier = [...list.children];
  const placeOf = (entry) => (earlier.includes(entry) ? earlier.indexOf(entry) : earlier.length);
  if (list.querySelector('[open]')) entries.sort((a, b) => placeOf(a) - placeOf(b));
  refill(list, entries, more > 0 && html('p', { class: 'muted' }, `The table has ${plural(more, 'more cause')}.`));
}

const causeEntry = (trial, open) =>
  html(
    'details',
    { open },
    html('summary', { 'data-key': trial.id }, html('b', { class: trial.status }), ' ', causeOf(trial)),
    html('pre', { tabindex: 0 }, errorOf(trial)),
    html('p', { class: 'muted' }),
  );

/** The choices, for a run that has no trial to show them. */
export function drawSpace() {
  byId('space').hidden = run.trials.length > 0 || run.labels.length === 0;
  if (byId('space').hidden) return;
  const cells = (tag, texts) =>
    html(
      'tr',
      {},
      texts.map((text) => html(tag, {}, text)),
    );
  refill(
    byId('space-table'),
    html('thead', {}, cells('th', ['Choice', 'Kind', 'Candidates'])),
    html(
      'tbody',
      {},
      run.labels.map((label) => cells('td', [label.name, label.kind, (label.candidates ?? label.options).join(', ')])),
    ),
  );
}
