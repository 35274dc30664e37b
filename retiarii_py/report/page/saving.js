// A figure as a file that stands alone: under its title, and above its note.

import { byId, colour, html, svg } from './dom.js';
import { FONT, wrapped } from './text.js';

const PNG_SCALE = 3;
const LONGEST_PNG_SIDE = 16000;
const SHEET_MARGIN = 14;
const NARROWEST_SHEET = 380;
const TITLE_TEXT = { size: 14, weight: 700, tone: 'ink' };
const NOTE_TEXT = { size: 11, weight: 400, tone: 'muted' };

/** Downloads the figure `id` as 'svg' or 'png'. */
export async function saveFigure(id, format, runName) {
  const figure = byId(id);
  const canvas = figure.querySelector('.canvas');
  const isDiagram = canvas.classList.contains('diagram');
  const drawing = isDiagram ? canvas.querySelector('svg').cloneNode(true) : await chartDrawing(canvas);
  const notes = [figure.querySelector('.note').dataset.lasting, !isDiagram && zeroNote(canvas)];
  const sheet = sheetOf(drawing, titleOf(figure), notes.filter(Boolean).join(' '));
  const vector = URL.createObjectURL(
    new Blob([new XMLSerializer().serializeToString(sheet)], { type: 'image/svg+xml' }),
  );
  const download = `${runName}-${id}.${format}`.replace(/[^\w.-]+/g, '-');
  html('a', { href: format === 'svg' ? vector : await rastered(vector), download }).click();
}

/** The caption as it reads, with what its lists have selected. */
export const titleOf = (figure) =>
  [...figure.querySelectorAll('figcaption h3, figcaption select.titled')]
    .map((part) => (part.selectedOptions ? part.selectedOptions[0]?.text : part.textContent))
    .join(' ');

async function chartDrawing(canvas) {
  const size = { width: canvas.offsetWidth, height: canvas.offsetHeight };
  const source = await Plotly.toImage(canvas, { format: 'svg', imageDataOnly: true, ...size });
  return new DOMParser().parseFromString(source, 'image/svg+xml').documentElement;
}

function zeroNote({ layout }) {
  const isCutOff = ([name, axis]) =>
    name.startsWith('yaxis') && axis.title?.text && axis.type !== 'log' && axis.range[0] * axis.range[1] > 0;
  return Object.entries(layout).some(isCutOff) && 'The vertical axis does not start at zero.';
}

function sheetOf(drawing, title, note) {
  const [drawnWidth, drawnHeight] = ['width', 'height'].map((side) => parseFloat(drawing.getAttribute(side)));
  const width = Math.max(NARROWEST_SHEET, drawnWidth);
  let y = 6;
  const paragraph = (text, { size, weight, tone }) =>
    wrapped(text, width - 2 * SHEET_MARGIN, size, weight).map((line) => {
      y += 1.4 * size;
      return svg('text', { x: SHEET_MARGIN, y, 'font-size': size, 'font-weight': weight, fill: colour(tone) }, line);
    });
  const heading = paragraph(title, TITLE_TEXT);
  drawing.removeAttribute('style');
  const placed = svg('g', { transform: `translate(${(width - drawnWidth) / 2} ${y + 8})` }, drawing);
  y += 8 + drawnHeight;
  const footing = paragraph(note, NOTE_TEXT);
  const height = Math.ceil(y + 10);
  const paper = svg('rect', { width, height, fill: colour('card') });
  return svg(
    'svg',
    { width, height, viewBox: `0 0 ${width} ${height}`, 'font-family': FONT },
    paper,
    heading,
    placed,
    footing,
  );
}

async function rastered(vector) {
  const image = html('img', { src: vector });
  await image.decode();
  const scale = Math.min(PNG_SCALE, LONGEST_PNG_SIDE / Math.max(image.width, image.height));
  const pixels = html('canvas', { width: Math.round(image.width * scale), height: Math.round(image.height * scale) });
  pixels.getContext('2d').drawImage(image, 0, 0, pixels.width, pixels.height);
  return pixels.toDataURL('image/png');
}
