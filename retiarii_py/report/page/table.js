// Every trial, to sort, filter and open.

import { ask, button, byId, html, offer, refill } from './dom.js';
import { NONE, bytes, decimal, duration, percent, plural, whole } from './format.js';
import {
  FLOPS,
  MEMORY,
  PARAMS,
  STATUSES,
  causeOf,
  choiceText,
  errorOf,
  fixedArchLine,
  pairs,
  run,
  sampleText,
  withStatus,
} from './run.js';

const PAGE_ROWS = 25;

const COLUMNS = [
  { name: 'Trial', of: (trial) => trial.id },
  { name: 'Status', of: (trial) => STATUSES.indexOf(trial.status) },
  { name: 'Metric', of: (trial) => trial.metric, write: decimal },
  MEMORY,
  { name: 'Measured', of: (trial) => trial.measured?.peak_reserved, write: bytes },
  PARAMS,
  FLOPS,
  { name: 'Time', of: (trial) => trial.seconds, write: duration },
  { name: 'Parent', of: (trial) => trial.parent, write: String },
];
const UNITS = {
  '': 1,
  k: 1e3,
  m: 1e6,
  g: 1e9,
  kb: 1e3,
  mb: 1e6,
  gb: 1e9,
  kib: 2 ** 10,
  mib: 2 ** 20,
  gib: 2 ** 30,
  s: 1,
  min: 60,
  h: 3600,
};

const table = { column: COLUMNS[2], direction: undefined, page: 0, opened: new Set() };

const changeTable = (changes) => {
  Object.assign(table, { page: 0 }, changes);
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
  const tests = byId('filter')
    .value.toLowerCase()
    .replace(/\s*([<>]=?|=)\s*/g, '$1')
    .split(/,?\s+/)
    .filter(Boolean)
    .map(testFor);
  const { of } = table.column;
  const direction = table.direction ?? -run.sign;
  const missing = (trial) => of(trial) === undefined;
  const matches = (status ? withStatus(status) : run.trials)
    .filter((trial) => tests.every((test) => test(trial)))
    .sort((a, b) => missing(a) - missing(b) || direction * (of(a) - of(b)) || a.id - b.id);

  const lastPage = Math.max(0, Math.ceil(matches.length / PAGE_ROWS) - 1);
  table.page = Math.max(0, Math.min(table.page, lastPage));
  const start = table.page * PAGE_ROWS;
  const shown = matches.slice(start, start + PAGE_ROWS);
  byId('shown').textContent = shown.length
    ? `${whole(start + 1)}–${whole(start + shown.length)} of ${whole(matches.length)}`
    : 'No trial matches';
  byId('previous-page').ariaDisabled = table.page === 0;
  byId('next-page').ariaDisabled = table.page === lastPage;
  const columns = COLUMNS.filter((column) => run.trials.some((trial) => column.of(trial) !== undefined));
  refill(
    byId('trial-table'),
    html(
      'thead',
      {},
      html(
        'tr',
        {},
        columns.map((column) => headerCell(column, direction)),
        html('th', { scope: 'col' }, 'Sample'),
      ),
    ),
    html(
      'tbody',
      {},
      shown.map((trial) => trialRows(trial, columns)),
    ),
  );
}

/** `metric>0.9` compares a column, `width=16` matches a whole choice, and any other word is looked for in the text. */
function testFor(word) {
  const [, name, operator, number, unit] = word.match(/^([a-z]+)([<>]=?|=)(-?[\d.]+(?:e-?\d+)?)([a-z]*)$/) ?? [];
  const column = COLUMNS.find((each) => name && [each.name.toLowerCase(), each.field].includes(name));
  if (column && Object.hasOwn(UNITS, unit)) {
    const bound = Number(number) * UNITS[unit];
    return (trial) => {
      const value = column.of(trial);
      return (
        (operator.includes('=') && value === bound) ||
        (operator[0] === '<' && value < bound) ||
        (operator[0] === '>' && value > bound)
      );
    };
  }
  const isChoice = (choice) => choiceText(choice).toLowerCase() === word;
  const named = new Set(
    run.labels
      .flatMap(({ options }, label) => options.map((_, option) => [label, option]))
      .filter(isChoice)
      .map(String),
  );
  if (named.size) return (trial) => pairs(trial.sample).some((choice) => named.has(String(choice)));
  const inError = run.errors.map((error) => error.toLowerCase().includes(word));
  return (trial) =>
    inError[trial.error] ||
    word === String(trial.id) ||
    `${trial.status} ${trial.plan ? 'checkpointed' : ''} ${sampleText(trial)}`.toLowerCase().includes(word);
}

function headerCell(column, direction) {
  const sorted = column === table.column;
  const sort = () => changeTable({ column, direction: sorted ? -direction : column === COLUMNS[2] ? undefined : 1 });
  return html(
    'th',
    {
      scope: 'col',
      class: column.write && 'number',
      'aria-sort': sorted && (direction > 0 ? 'ascending' : 'descending'),
    },
    button(column.name, sort, { class: 'quiet', 'data-key': column.name }),
  );
}

function trialRows(trial, columns) {
  const open = table.opened.has(trial.id);
  const toggle = () => {
    table.opened[open ? 'delete' : 'add'](trial.id);
    drawTable();
  };
  const badge = (kind, text) => html('span', { class: `badge ${kind}` }, text);
  const rank =
    trial === run.best
      ? badge('best', 'best')
      : run.fronts[MEMORY.place].includes(trial.id) && badge('front', 'Pareto');
  const row = html(
    'tr',
    { class: 'trial', onclick: toggle },
    html('td', {}, button(trial.id, null, { class: 'quiet', 'aria-expanded': String(open), 'data-key': trial.id })),
    html(
      'td',
      {},
      html('span', { class: trial.status }, trial.status),
      rank,
      trial.plan && badge('plan', 'checkpointed'),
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
  return [row, open && html('tr', { class: 'details' }, html('td', { colspan: columns.length + 1 }, detailsOf(trial)))];
}

function detailsOf(trial) {
  const { plan, measured, metrics, retrained, notes = [] } = trial;
  const facts = [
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
  const line = html('pre', { class: 'fixed-arch' }, fixedArchLine(trial));
  return [
    facts.filter(Boolean).map((fact) => html('p', {}, fact)),
    trial.error !== undefined && html('pre', { class: 'traceback', tabindex: 0 }, errorOf(trial)),
    line,
    html(
      'div',
      { class: 'actions' },
      button('Copy the fixed_arch line', (event) => copyText(line, event.target), {
        'data-key': `copy ${trial.id}`,
        'aria-live': 'polite',
      }),
      button('Replay', () => ask('replay', trial), { 'data-key': `replay ${trial.id}` }),
      run.trials.length > 1 && button('Compare', () => ask('compare', trial), { 'data-key': `compare ${trial.id}` }),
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
