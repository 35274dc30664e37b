// The table's filter: terms that must all match. One that compares names a column or a choice; any other is text.

import { STATUSES, pairs, run, sampleText } from './run.js';

const UNITS = {
  '': 1,
  '%': 0.01,
  k: 1e3,
  m: 1e6,
  g: 1e9,
  t: 1e12,
  b: 1,
  kb: 1e3,
  mb: 1e6,
  gb: 1e9,
  kib: 2 ** 10,
  mib: 2 ** 20,
  gib: 2 ** 30,
  us: 1e-6,
  µs: 1e-6,
  ms: 1e-3,
  s: 1,
  min: 60,
  h: 3600,
};

/** Whether each operator holds, given the sign of a value less the bound. */
const OPERATORS = {
  '=': (order) => order === 0,
  '==': (order) => order === 0,
  '!=': (order) => order !== 0,
  '<': (order) => order < 0,
  '<=': (order) => order <= 0,
  '>': (order) => order > 0,
  '>=': (order) => order >= 0,
};

class NotUnderstood extends Error {}

/** `matches(trial)`, and a sentence for each term that is not understood. No trial matches such a term. */
export function filterFor(query, columns) {
  const joined = query.toLowerCase().replace(/\s*([<>=!]=|[<>=])\s*/g, '$1');
  const terms = joined.match(/(?:\([^)]*\)|\[[^\]]*\]|"[^"]*"|\S)+/g) ?? []; // brackets and quotes may hold spaces
  const problems = [];
  const tests = terms.map((term) => {
    try {
      return testFor(term.replace(/,$/, '').replaceAll('"', ''), columns);
    } catch (error) {
      if (!(error instanceof NotUnderstood)) throw error;
      problems.push(`“${term}” is not understood: ${error.message}.`);
      return () => false;
    }
  });
  return { matches: (trial) => tests.every((test) => test(trial)), problems };
}

function testFor(term, columns) {
  const [, name, operator, wanted] = term.match(/^(.+?)([<>=!]=|[<>=])(.*)$/) ?? [];
  if (!operator) return textTest(term);
  if (!wanted) throw new NotUnderstood(`a value must follow ${operator}`);
  const label = run.labels.findIndex((each) => each.name.toLowerCase() === name);
  if (label >= 0) return choiceTest(label, operator, wanted);
  if (name === 'status') return statusTest(operator, wanted);
  const column = columns.find((each) => [each.name.toLowerCase(), each.field.toLowerCase()].includes(name));
  if (column) return columnTest(column, operator, wanted);
  if (run.errors.some((error) => error.toLowerCase().includes(term))) return textTest(term);
  throw new NotUnderstood(`no column or choice is called ${name}`);
}

/** A number with an optional unit, or NaN. */
function amountOf(text) {
  const [, number, unit] = text.match(/^([-+]?[\d.]+(?:e[-+]?\d+)?)(.*)$/) ?? [];
  return Object.hasOwn(UNITS, unit) ? Number(number) * UNITS[unit] : NaN;
}

/** The sign of `value - bound`, where a rounding error, as in 70 times 1%, is no difference. */
const orderOf = (value, bound) => (Math.abs(value - bound) <= 1e-12 * Math.abs(bound) ? 0 : value - bound);

const isEquality = (operator) => ['=', '==', '!='].includes(operator);

function columnTest({ of, write = String }, operator, wanted) {
  const bound = amountOf(wanted);
  if (Number.isNaN(bound)) throw new NotUnderstood(`${wanted} is not a number such as 0.9, 5M, 8GiB or 20ms`);
  const isAsShown = (value) => isEquality(operator) && write(value).toLowerCase().replace(' ', '') === wanted;
  return (trial) =>
    of(trial) !== undefined && OPERATORS[operator](isAsShown(of(trial)) ? 0 : orderOf(of(trial), bound));
}

function statusTest(operator, wanted) {
  if (!isEquality(operator) || !STATUSES.includes(wanted))
    throw new NotUnderstood(`a status is, or is not, one of ${STATUSES.join(', ')}`);
  return (trial) => OPERATORS[operator](trial.status === wanted ? 0 : 1);
}

/** A trial that does not use the choice matches no term about it. */
function choiceTest(label, operator, wanted) {
  const { name, options, literals, candidates = [] } = run.labels[label];
  const bound = amountOf(wanted);
  const numbers = literals.map(Number);
  const bare = (text) => text.toLowerCase().replace(/[\s']/g, '');
  const isNamed = (text) => bare(text) === bare(wanted);
  const isNumeric = !Number.isNaN(bound) && !numbers.every(Number.isNaN);
  if (!isNumeric && !isEquality(operator)) throw new NotUnderstood(`${operator} compares numbers`);
  if (!isNumeric && ![...options, ...literals, ...candidates].some(isNamed))
    throw new NotUnderstood(`${name} has no option ${wanted}`);
  const holds = options.map((text, option) =>
    OPERATORS[operator](isNamed(text) || isNamed(literals[option]) ? 0 : orderOf(numbers[option], bound)),
  );
  return (trial) => pairs(trial.sample).some(([each, option]) => each === label && holds[option]);
}

function textTest(word) {
  const inError = run.errors.map((error) => error.toLowerCase().includes(word));
  const badges = (trial) => [
    trial.plan && 'checkpointed',
    trial.origin && 'another run',
    trial.unknownCost && 'unknown cost',
  ];
  const textOf = (trial) => [trial.status, ...badges(trial), sampleText(trial)].filter(Boolean).join(' ');
  return (trial) => inError[trial.error] || word === String(trial.id) || textOf(trial).toLowerCase().includes(word);
}
