// Every trial, to sort, filter and open.

import { ask, button, byId, html, offer, refill, reused } from './dom.js';
import { filterFor } from './filter.js';
import { NONE, bytes, decimal, duration, percent, plural, whole } from './format.js';
import { ALLOCATED } from './quantities.js';
import { STATUSES, causeOf, codeOf, errorOf, mainFront, run, sampleText, withStatus } from './run.js';

const PAGE_ROWS = 25;

/** `field` and `name` are what the filter calls a column. */
const allColumns = () => [
  { field: 'id', name: 'Trial', of: (trial) => trial.id },
  { field: 'status', name: 'Status', of: (trial) => STATUSES.indexOf(trial.status) },
  run.metric,
  ...run.quantities,
  { field: 'measured', name: 'Measured', of: (trial) => trial.measured?.peak_reserved, write: bytes },
  { field: 'seconds', name: 'Time', of: (trial) => trial.seconds, write: duration },
  { field: 'parent', name: 'Parent', of: (trial) => trial.parent, write: String },
];

/** An entry of a result may have the field or the name of another column, but not both. */
const keyOf = (column) => `${column.field} ${column.name}`;

/** `held` is the trial whose row the reader opened last. The table turns its pages to stay with it as the run grows. */
const table = { key: undefined, direction: undefined, page: 0, opened: new Set(), held: undefined };

const changeTable = (changes) => {
  Object.assign(table, { page: 0, held: undefined }, changes);
  drawTable();
};

byId('filter').addEventListener('input', () => changeTable({}));
byId('status-filter').addEventListener('change', () => changeTable({}));
byId('previous-page').addEventListener('click', () => changeTable({ page: table.page - 1 }));
byId('next-page').addEventListener('click', () => changeTable({ page: table.page + 1 }));

export function drawTable() {
  byId('trials').hidden = run.trials.length === 0;
  const present = STATUSES.filter((status) => withStatus(status).length);
  offer(byId('status-filter'), [['', 'Every status'], ...present.map((status) => [status, status])]);
  const status = byId('status-filter').value;
  const columns = allColumns().filter((column) => run.trials.some((trial) => column.of(trial) !== undefined));
  const { matches: isWanted, problems } = filterFor(byId('filter').value, allColumns());
  byId('filter-problem').textContent = problems.join(' ');
  const direction = table.direction ?? -run.sign;
  const sortedBy = columns.find((column) => keyOf(column) === table.key) ?? run.metric;
  const matches = (status ? withStatus(status) : run.trials).filter(isWanted).sort(orderBy(sortedBy, direction));

  const focused = document.activeElement.closest('#trial-table tr')?.dataset.trial;
  const held = matches.findIndex(({ id }) => id === Number(focused ?? table.held));
  if (held >= 0) table.page = Math.floor(held / PAGE_ROWS);
  const lastPage = Math.max(0, Math.ceil(matches.length / PAGE_ROWS) - 1);
  table.page = Math.max(0, Math.min(table.page, lastPage));
  const start = table.page * PAGE_ROWS;
  const shown = matches.slice(start, start + PAGE_ROWS);
  byId('shown').textContent = shown.length
    ? `${whole(start + 1)}–${whole(start + shown.length)} of ${whole(matches.length)}`
    : problems.length
      ? 'The filter is not understood'
      : 'No trial matches';
  byId('previous-page').ariaDisabled = table.page === 0;
  byId('next-page').ariaDisabled = table.page === lastPage;
  const shownColumns = columns.filter((column) => column !== ALLOCATED);
  const headers = shownColumns.map((column) => headerCell(column, column === sortedBy, direction));
  refill(byId('trial-table').tHead, html('tr', {}, headers, html('th', { scope: 'col' }, 'Sample')));
  refill(
    byId('trial-table').tBodies[0],
    shown.map((trial) => trialRows(trial, shownColumns)),
  );
}

/** Trials without a value come last. By the metric, so do those that stopped early, whose result is not a final one. */
function orderBy(column, direction) {
  const { of } = column;
  const tier = (trial) => {
    if (of(trial) === undefined) return 2;
    return column === run.metric && trial.status !== 'succeeded' ? 1 : 0;
  };
  // Of two that tie in the metric, the other objectives say which is better.
  const ranks = new Map(column === run.metric ? run.ranking.map((id, rank) => [id, rank]) : []);
  return (a, b) => tier(a) - tier(b) || direction * (of(a) - of(b)) || ranks.get(a.id) - ranks.get(b.id) || a.id - b.id;
}

function headerCell(column, sorted, direction) {
  const first = column === run.metric ? undefined : 1;
  const sort = () => changeTable({ key: keyOf(column), direction: sorted ? -direction : first });
  return html(
    'th',
    {
      scope: 'col',
      class: column.write && 'number',
      'aria-sort': sorted && (direction > 0 ? 'ascending' : 'descending'),
    },
    button(column.name, sort, { class: 'quiet', 'data-key': keyOf(column) }),
  );
}

function trialRows(trial, columns) {
  const open = table.opened.has(trial.id);
  const toggle = () => {
    table.opened[open ? 'delete' : 'add'](trial.id);
    table.held = trial.id;
    drawTable();
  };
  const badge = (kind, text) => html('span', { class: `badge ${kind}` }, text);
  const rank = trial === run.best ? badge('best', 'best') : mainFront().has(trial) && badge('front', 'Pareto');
  const row = html(
    'tr',
    { class: 'trial', 'data-trial': trial.id, onclick: toggle },
    html('td', {}, button(trial.id, null, { class: 'quiet', 'aria-expanded': String(open), 'data-key': trial.id })),
    html(
      'td',
      {},
      html('span', { class: trial.status }, trial.status),
      rank,
      trial.plan && badge('plan', 'checkpointed'),
      trial.origin && badge('muted', 'another run'),
      trial.unknownCost && badge('muted', 'unknown cost'),
    ),
    columns
      .slice(2)
      .map(({ of, write }) => html('td', { class: 'number' }, of(trial) === undefined ? NONE : write(of(trial)))),
    html(
      'td',
      { class: 'wide' },
      trial.error !== undefined && html('span', { class: trial.status }, causeOf(trial), ' · '),
      sampleText(trial),
    ),
  );
  if (!open) return row;
  const details = reused(byId('trial-table').tBodies[0], [trial.id, factsOf(trial), errorOf(trial)], () =>
    html('tr', { class: 'details', 'data-trial': trial.id }, html('td', {}, detailsOf(trial))),
  );
  details.firstChild.colSpan = columns.length + 1;
  return [row, details];
}

function factsOf(trial) {
  const { plan, measured, metrics, retrained, origin, pauses, unknownCost, notes = [] } = trial;
  const facts = [
    origin && `It was trained as trial ${origin.trial} of ${origin.run}, and used none of this run's budget.`,
    pauses && `It was paused after ${pauses.length > 1 ? 'results' : 'result'} ${pauses.join(', ')}.`,
    unknownCost && `A cost or a measure is unknown: ${unknownCost}`,
    plan &&
      `Checkpointed in ${plural(plan.segments, 'segment')}: ${bytes(plan.unplanned_peak_reserved)} became ${bytes(plan.peak_reserved)}, for ${percent(plan.extra_flops)} more work.`,
    measured &&
      `Measured on ${measured.gpu}: ${bytes(measured.peak_reserved)} reserved and ${bytes(measured.peak_allocated)} allocated.`,
    metrics &&
      `Also reported: ${Object.entries(metrics)
        .map(([name, value]) => `${name} ${typeof value === 'number' ? decimal(value) : JSON.stringify(value)}`)
        .join(', ')}.`,
    retrained && `Retrained with new seeds: ${retrained.map((value) => decimal(value)).join(', ')}.`,
    ...notes.map((note) => `Its cost is approximate: ${note}.`),
  ];
  return facts.filter(Boolean);
}

function detailsOf(trial) {
  const code = html('pre', { class: 'fixed-arch' }, codeOf(trial));
  return [
    factsOf(trial).map((fact) => html('p', {}, fact)),
    trial.error !== undefined && html('pre', { class: 'traceback', tabindex: 0 }, errorOf(trial)),
    code,
    html(
      'div',
      { class: 'actions' },
      button('Copy the code', (event) => copyText(code, event.target), {
        'data-key': `copy ${trial.id}`,
        'aria-live': 'polite',
      }),
      button('Replay', () => ask('replay', trial), { 'data-key': `replay ${trial.id}` }),
      (run.live || run.trials.length > 1) &&
        button('Compare', () => ask('compare', trial), { 'data-key': `compare ${trial.id}` }),
    ),
  ];
}

/** A notebook's frame may have no clipboard. Then the text is left selected. */
async function copyText(source, control) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    control.textContent = 'Copied';
  } catch {
    getSelection().selectAllChildren(source);
    control.textContent = document.execCommand('copy') ? 'Copied' : 'Selected: now copy it';
  }
}
