// Measuring the text of figures.

import { html } from './dom.js';

export const FONT = 'Helvetica, Arial, sans-serif';

const ruler = html('canvas').getContext('2d');

export function widthOf(text = '', size, weight = 400) {
  ruler.font = `${weight} ${size}px ${FONT}`;
  return ruler.measureText(text).width;
}

/** The lines of `text` within `room` pixels. */
export function wrapped(text, room, size, weight) {
  const lines = [];
  for (const word of text.split(' ').filter(Boolean)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && widthOf(longer, size, weight) <= room) lines[lines.length - 1] = longer;
    else lines.push(word);
  }
  return lines;
}
