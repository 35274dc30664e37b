// The table's filter: terms that must all match. One that compares names a column or a choice; any other is text.

import { bytes, count, duration, shortTime } from './format.js';
import { STATUSES, pairs, run, sampleText } from './run.js';

const COUNT_UNITS = { k: 1e3, m: 1e6, g: 1e9, b: 1e9, t: 1e12 };
const DECIMAL_BYTES = { b: 1, k: 1e3, kb: 1e3, m: 1e6, mb: 1e6, g: 1e9, gb: 1e9 };
const BYTE_UNITS = { ...DECIMAL_BYTES, kib: 2 ** 10, mib: 2 ** 20, gib: 2 ** 30 };
const TIME_UNITS = { us: 1e-6, µs: 1e-6, ms: 1e-3, s: 1, m: 60, min: 60, h: 3600 };
const ANY_UNITS = { '%': 0.01, ...BYTE_UNITS, ...TIME_UNITS, ...COUNT_UNITS };

/** By how a column is written, since 7B parameters are not 7 bytes, and 5m of training are not 5M seconds. */
const UNITS_BY_FORMAT = new Map([
  [count, { units: COUNT_UNITS, example: '5M' }],
  [bytes, { units: BYTE_UNITS, example: '8GiB' }],
  [shortTime, { units: TIME_UNITS, example: '20ms' }],
  [duration, { units: TIME_UNITS, example: '5min' }],
]);

const INFINITIES = new Map(Object.entries({ inf: Infinity, '-inf': -Infinity }));

const COMPARISON = /^(.+?)([<>=!]=|[<>=])(.*)$/;
const AND = /^(and|&&?)$/i;
const OR = /^(or|\|\|?)$/i;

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
  const joined = query.replace(/\s*([<>=!]=|[<>=])\s*/g, '$1');
  const terms = joined.match(/(?:\([^)]*\)|\[[^\]]*\]|"[^"]*"|\S)+/g) ?? []; // brackets and quotes may hold spaces
  const problems = [];
  const compares = terms.some((term) => COMPARISON.test(term)); // if none does, 'and' and 'or' are words to look for
  const tests = terms.map((term) => {
    if (compares && AND.test(term)) return () => true;
    try {
      if (compares && OR.test(term)) throw new NotUnderstood('all terms must match');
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
  const lowerCase = term.toLowerCase();
  const [, name, operator, wanted] = lowerCase.match(COMPARISON) ?? [];
  if (!operator) return textTest(lowerCase);
  if (!wanted) throw new NotUnderstood(`a value must follow ${operator}`);
  const [, spelling] = term.match(COMPARISON);
  const label = labelCalled(spelling);
  if (label >= 0) return choiceTest(label, operator, wanted);
  if (name === 'status') return statusTest(operator, wanted);
  const column =
    columns.find((each) => each.name === spelling) ??
    columns.find((each) => [each.name.toLowerCase(), each.field.toLowerCase()].includes(name));
  if (column) return columnTest(column, operator, wanted);
  if (run.errors.some((error) => error.toLowerCase().includes(lowerCase))) return textTest(lowerCase);
  throw new NotUnderstood(`no column or choice is called ${name}`);
}

/** The number of a label, or -1. Case matters only between labels such as `C` and `c`. */
function labelCalled(name) {
  const exact = run.labels.findIndex((each) => each.name === name);
  return exact >= 0 ? exact : run.labels.findIndex((each) => each.name.toLowerCase() === name.toLowerCase());
}

/** A number, perhaps with one of `units`, or NaN. */
function amountOf(text, units = ANY_UNITS) {
  const [, number, unit] = text.match(/^([-+]?[\d.]+(?:e[-+]?\d+)?)(.*)$/) ?? [];
  if (unit === '') return Number(number);
  return Object.hasOwn(units, unit) ? Number(number) * units[unit] : NaN;
}

/** The sign of `value - bound`, where a rounding error, as in 70 times 1%, is no difference. */
const orderOf = (value, bound) => (Math.abs(value - bound) <= 1e-12 * Math.abs(bound) ? 0 : value - bound);

const isEquality = (operator) => ['=', '==', '!='].includes(operator);

function columnTest({ of, write = String }, operator, wanted) {
  const { units, example = '0.9' } = UNITS_BY_FORMAT.get(write) ?? {};
  const bound = amountOf(wanted, units);
  if (Number.isNaN(bound)) throw new NotUnderstood(`${wanted} is not a number such as ${example}`);
  const typed = (text) => text.toLowerCase().replace(' ', '').replace('µ', 'u');
  const isAsShown = (value) => isEquality(operator) && typed(write(value)) === typed(wanted);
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
  const numbers = literals.map((literal, option) => INFINITIES.get(options[option]) ?? Number(literal));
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
