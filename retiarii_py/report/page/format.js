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
/** A result may have an entry `params` or `flops` in units of its own, such as 11.69. */
export const count = (amount) => (Math.abs(amount) < 1000 ? decimal(amount) : written(countScale(amount)));
export const whole = (amount) => amount.toLocaleString('en-US');
export const plural = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? '' : 's'}`;
export const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`;
export const signed = (change, write) => (change > 0 ? '+' : '−') + write(Math.abs(change));
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

/** As `tail`, for the path of a module, which is cut at a dot where it can be. */
export const pathTail = (path, most) => (path.length > most ? tail(path, most).replace(/^…[^.]*\./, '…') : path);

/** `texts` within `most` letters each. Where `cut` would make two of them alike, they show the part that differs. */
export function toldApart(texts, most, cut = shortened) {
  return texts.map((text) => {
    const twins = texts.filter((other) => other !== text && cut(other, most) === cut(text, most));
    if (twins.length === 0) return cut(text, most);
    const parting = Math.max(...twins.map((twin) => [...text, ''].findIndex((letter, at) => letter !== twin[at])));
    const start = Math.min(parting - (most >> 1), text.length - most + 1);
    return shortened(start > 0 ? `…${text.slice(start)}` : text, most);
  });
}

/** No digit before the point is rounded away, since the zeros in its place would read as exact. */
export function decimal(value, digits = 5) {
  const rounded = Number(value.toPrecision(digits));
  const extreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e9);
  if (extreme) return rounded.toExponential();
  return Math.abs(value) >= 10 ** digits ? value.toFixed(0) : String(rounded);
}

export function duration(seconds) {
  if (seconds < 1) return `${(1000 * seconds).toFixed(0)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  return seconds < 5400 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Plotly reads a little HTML in its text. */
export const literally = (text) => text.replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');
