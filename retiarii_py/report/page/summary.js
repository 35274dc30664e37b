// The top and the foot of the page: what the run is, what it found, and why trials failed.

import { byId, groupBy, html, refill, tile } from './dom.js';
import { NONE, bytes, count, decimal, duration, plural, whole } from './format.js';
import { FLOPS, MEMORY, PARAMS, STATUSES, causeOf, errorOf, run, withStatus } from './run.js';

const MOST_CAUSES = 6;

export function drawSummary() {
  document.title = `${run.name} · search report`;
  byId('name').textContent = run.name;
  const began = new Date(run.created * 1000).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' });
  byId('origin').textContent = `${run.model?.class} · ${run.strategy} · ${began}`;
  refill(byId('summary'), bestTiles(), tallyTile(), timeTile());
  refill(byId('changes'), run.changes.map(changeNotice));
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
  const { best, limits } = run;
  const direction = `${run.sign > 0 ? 'higher' : 'lower'} is better`;
  if (!best) return tile('Best metric', NONE, direction);
  const metric = tile('Best metric', decimal(best.metric), `trial ${best.id} · ${direction}`);
  if (!best.cost) return metric;
  const remarks = [
    best.measured ? `measured ${bytes(best.measured.peak_reserved)}` : 'predicted',
    limits.peak_reserved && `fits ${bytes(limits.peak_reserved)}`,
    best.plan && 'checkpointed',
  ];
  return [
    metric,
    tile('Its GPU memory', bytes(MEMORY.of(best)), remarks.filter(Boolean).join(' · ')),
    tile('Its parameters', count(PARAMS.of(best)), `${count(FLOPS.of(best))} FLOPs forward`),
  ];
}

function tallyTile() {
  const counts = STATUSES.map((status) => [withStatus(status).length, status]).filter(([amount]) => amount);
  return tile(
    'Trials',
    whole(run.trials.length),
    counts.map(([amount, status]) => `${whole(amount)}\u00a0${status}`).join(' · '),
  );
}

function timeTile() {
  const timed = run.trials.filter((trial) => trial.seconds !== undefined);
  const total = timed.reduce((sum, trial) => sum + trial.seconds, 0);
  return timed.length > 0 && tile('Time in trials', duration(total), `${duration(total / timed.length)} each`);
}

function stateText() {
  const trained = run.trials.filter((trial) => !['rejected', 'running'].includes(trial.status)).length;
  if (run.live)
    return `The search is running${run.budget ? `: ${whole(trained)} of ${plural(run.budget, 'trial')} done` : ''}.`;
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
  if (section.nextElementSibling !== follower) follower.before(section);
  const kindOf = (trial) => causeOf(trial).replace(/\d+(\.\d+)?/g, '#');
  const causes = [...groupBy(failed, kindOf).values()].sort((a, b) => b.length - a.length);
  const opened = new Set([...section.querySelectorAll('[open] summary')].map((each) => each.dataset.key));
  const entry = ([first, ...others], place) =>
    html(
      'details',
      { open: opened.has(String(first.id)) || (place === 0 && !run.best) },
      html(
        'summary',
        { 'data-key': first.id },
        html('b', { class: first.status }, `${whole(others.length + 1)} ${first.status}`),
        ' ',
        causeOf(first),
      ),
      html('pre', { tabindex: 0 }, errorOf(first)),
      html(
        'p',
        { class: 'muted' },
        `This is trial ${first.id}${others.length ? `; the table has the other ${whole(others.length)}` : ''}.`,
      ),
    );
  const more = causes.length - MOST_CAUSES;
  refill(
    byId('causes'),
    causes.slice(0, MOST_CAUSES).map(entry),
    more > 0 && html('p', { class: 'muted' }, `The table has ${plural(more, 'rarer cause')}.`),
  );
}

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
