// Boxes and arrows as SVG. Colours and fonts are attributes, so that a saved drawing stands alone.

import { colour, refill, svg } from './dom.js';
import { PADDING, asFlow, asOutline } from './layout.js';
import { FONT } from './text.js';

const MARGIN = 14;
const DASHES = '4 3';
const SMALLEST_SCALE = 0.7;

/**
 * Draws into `canvas` and scrolls to what is `marked`. A box has two lines of text, `title` and `figure` above
 * `subtitle` and `subfigure`. One that is `open` is a frame around the boxes that name it as their `parent`.
 * What is `removed` is dashed. Without `arrows` the boxes are an outline: each has one line, and hangs under its `parent`.
 */
export function drawDiagram(canvas, boxes, arrows, { description, follow }) {
  const { places, routes } = arrows ? asFlow(boxes, arrows, canvas.offsetWidth) : asOutline(boxes);
  const corners = [
    ...places.flatMap((at) => [
      { x: at.left, y: at.top },
      { x: at.left + at.width, y: at.top + at.height },
    ]),
    ...routes.flat(),
  ];
  const extent = (axis, pick) => corners.reduce((bound, corner) => pick(bound, corner[axis]), corners[0][axis]);
  const [x, y] = [extent('x', Math.min) - MARGIN, extent('y', Math.min) - MARGIN];
  const [width, height] = [
    Math.ceil(extent('x', Math.max) + MARGIN - x),
    Math.ceil(extent('y', Math.max) + MARGIN - y),
  ];
  const drawn = (wanted) =>
    boxes.map((box, place) => Boolean(box.open) === wanted && (wanted ? drawFrame : drawBox)(box, places[place]));
  const fitted = Math.min(1, (canvas.offsetWidth - 18) / width);
  const scale = Math.max(
    SMALLEST_SCALE,
    canvas.offsetHeight / height > 0.8 ? Math.min(fitted, (canvas.offsetHeight - 4) / height) : fitted,
  );
  const size = {
    width,
    height,
    viewBox: `${x} ${y} ${width} ${height}`,
    style: `width: ${width * scale}px; height: ${height * scale}px`,
  };
  refill(
    canvas,
    svg(
      'svg',
      { ...size, 'font-family': FONT, role: 'group', 'aria-label': description },
      svg('rect', { x, y, width, height, fill: colour('card') }),
      drawn(true),
      routes.map((points, place) => (arrows ? drawArrow(points, arrows[place]) : drawBranch(points))),
      drawn(false),
    ),
  );
  canvas.tabIndex = 0;

  const focus = places[boxes.findIndex((box) => (box.marked || box.removed || box.rewired) && !box.open)];
  if (focus && follow) {
    const top = (focus.top - y) * scale;
    if (top < canvas.scrollTop || top > canvas.scrollTop + canvas.clientHeight * 0.7)
      canvas.scrollTop = top - canvas.clientHeight * 0.35;
    canvas.scrollLeft = (focus.left + focus.width / 2 - x) * scale - canvas.clientWidth / 2;
  }
}

const drawBranch = ([from, to]) =>
  svg('path', { d: `M${from.x} ${from.y}V${to.y}H${to.x}`, fill: 'none', stroke: colour('faint') });

function interactive(box) {
  const marks = box.open ? [] : [box.marked && 'marked', box.removed && 'removed'].filter(Boolean);
  const state = { class: ['box', ...marks].join(' ') };
  if (!box.toggle) return state;
  const onkeydown = (event) => {
    if (event.key !== 'Enter' && event.key !== ' ') return;
    event.preventDefault();
    box.toggle();
  };
  return {
    ...state,
    role: 'button',
    tabindex: 0,
    'aria-expanded': String(Boolean(box.expanded)),
    'data-key': box.id,
    onclick: box.toggle,
    onkeydown,
  };
}

function drawFrame(box, { left, top, width, height }) {
  const room = Math.max(3, Math.floor((width / 2 - 14) / 5));
  const name = box.subtitle.length > room ? `…${box.subtitle.slice(1 - room)}` : box.subtitle;
  return svg(
    'g',
    interactive(box),
    svg('title', {}, box.tooltip),
    svg('rect', {
      x: left,
      y: top,
      width,
      height,
      rx: 8,
      fill: colour('faint'),
      'fill-opacity': 0.07,
      stroke: colour('faint'),
      'stroke-opacity': 0.5,
    }),
    svg('text', { x: left + 7, y: top + 11.5, 'font-size': 10, fill: colour('muted') }, `− ${name}`),
  );
}

/** A box's fill and stroke. */
function tonesOf({ removed, marked, plain }) {
  if (removed) return ['card', 'bad'];
  if (marked) return ['mark-wash', 'mark'];
  return plain ? ['card', 'faint'] : ['accent-wash', 'accent'];
}

function drawBox(box, { left, top, width, height }) {
  const [fill, stroke] = tonesOf(box);
  const outline = {
    width,
    height,
    rx: box.plain ? 11 : 5,
    fill: colour(fill),
    stroke: colour(stroke),
    'stroke-width': box.marked ? 1.8 : 0.8,
    'stroke-dasharray': box.removed && DASHES,
  };
  const text = (words, isRight, y, size, tone, weight) =>
    words &&
    svg(
      'text',
      {
        x: isRight ? width - PADDING : PADDING,
        y,
        'text-anchor': isRight && 'end',
        'font-size': size,
        'font-weight': weight,
        fill: colour(tone),
      },
      words,
    );
  return svg(
    'g',
    { transform: `translate(${left} ${top})`, ...interactive(box) },
    svg('title', {}, box.tooltip),
    box.toggle && !box.expanded && svg('rect', { ...outline, x: 3, y: 3, 'stroke-width': 0.6 }),
    svg('rect', outline),
    box.load > 0 &&
      svg('rect', {
        x: PADDING,
        y: height - 3.5,
        width: Math.max(1, box.load * (width - 2 * PADDING)),
        height: 2,
        fill: colour(stroke),
        opacity: 0.7,
      }),
    [
      text(box.title, false, 15, 12, box.removed ? 'bad' : 'ink', 700),
      text(box.figure, true, 15, 11, box.subtitle === undefined ? 'muted' : 'ink'),
      text(box.subtitle, false, 28, 10.5, 'muted'),
      text(box.subfigure, true, 28, 10.5, box.subfigureMarked ? 'mark' : 'muted', box.subfigureMarked && 700),
    ].filter(Boolean),
  );
}

/** A smooth line through dagre's points, with a head at the last. */
function drawArrow(points, { state }) {
  const tone = colour({ new: 'mark', lost: 'bad' }[state] ?? 'muted');
  const [before, end] = points.slice(-2);
  const middle = (a, b) => `${(a.x + b.x) / 2} ${(a.y + b.y) / 2}`;
  const bends = points.slice(1, -1).map((point, place) => `Q${point.x} ${point.y} ${middle(point, points[place + 2])}`);
  const angle = (Math.atan2(end.y - before.y, end.x - before.x) * 180) / Math.PI;
  return svg(
    'g',
    { class: state && `${state}-link` },
    svg('path', {
      d: `M${points[0].x} ${points[0].y}${bends.join('')}L${end.x} ${end.y}`,
      fill: 'none',
      stroke: tone,
      'stroke-width': state === 'new' && 2,
      'stroke-dasharray': state === 'lost' && DASHES,
    }),
    svg('path', {
      d: 'M0 0L-5.5 3V-3Z',
      transform: `translate(${end.x} ${end.y}) rotate(${angle})`,
      fill: tone,
    }),
  );
}
