// Figures as people write them, in the units that the command line uses.

export const NONE = '–';

function scaled(amount, step, units) {
  let power = 0;
  for (; Math.abs(amount) >= step && power < units.length - 1; power++) amount /= step;
  return { amount, power, unit: units[power], divisor: step ** power };
}

const written = ({ amount, power, unit }) => amount.toFixed(power ? 2 : 0) + unit;

export const byteScale = (amount) => scaled(amount, 1024, [' B', ' KiB', ' MiB', ' GiB', ' TiB']);
export const countScale = (amount) => scaled(amount, 1000, ['', 'K', 'M', 'G', 'T', 'P']);
export const timeScale = (seconds) => {
  const scale = scaled(seconds * 1e6, 1000, [' µs', ' ms', ' s']);
  return { ...scale, divisor: scale.divisor / 1e6 };
};
export const plainScale = () => ({ divisor: 1, unit: '' });
export const shortTime = (seconds) => written(timeScale(seconds));
export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' });
export const bytes = (amount) => written(byteScale(amount));
export const count = (amount) => written(countScale(amount));
export const whole = (amount) => amount.toLocaleString('en-US');
export const plural = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? '' : 's'}`;
export const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`;
export const signed = (change, write) => (change > 0 ? '+' : '−') + write(Math.abs(change));
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

/** As `tail`, for the path of a module, which is cut at a dot where it can be. */
export const pathTail = (path, most) => (path.length > most ? tail(path, most).replace(/^…[^.]*\./, '…') : path);

export function decimal(value, digits = 5) {
  const rounded = Number(value.toPrecision(digits));
  const extreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e9);
  return extreme ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  if (seconds < 1) return `${(1000 * seconds).toFixed(0)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  return seconds < 5400 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Plotly reads a little HTML in its text. */
export const literally = (text) => text.replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');
