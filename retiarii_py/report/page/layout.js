// Where the boxes of a diagram go: as a flow laid out by dagre, or as an outline.

import { groupBy } from './dom.js';
import { widthOf } from './text.js';

const BOX_HEIGHT = 36;
const EVEN_WIDTH = 190;
const ROW_HEIGHT = 22;
const INDENT = 24;
export const PADDING = 9;
const FRAME_PADDING = 7;
const FRAME_CAPTION = 16;

const boxWidth = (box) =>
  2 * PADDING +
  14 +
  Math.max(
    widthOf(box.title, 12, 700) + widthOf(box.figure, 11),
    widthOf(box.subtitle, 10.5) + widthOf(box.subfigure, 10.5),
  );

/** Boxes of one width line up best, so they get that if the whole still fits in `room` pixels. */
export function asFlow(boxes, arrows, room) {
  const even = flow(boxes, arrows, EVEN_WIDTH);
  return even.places.every(({ left, width }) => left + width <= room) ? even : flow(boxes, arrows, 0);
}

function flow(boxes, arrows, leastWidth) {
  const ids = new Map(boxes.map((box, place) => [box.id, `box${place}`]));
  const nodes = boxes.map((box) => ({
    v: ids.get(box.id),
    parent: ids.get(box.parent),
    width: Math.max(leastWidth, boxWidth(box)),
    height: BOX_HEIGHT,
  }));
  const edges = arrows.map(({ from, to }) => ({ v: ids.get(from), w: ids.get(to) }));
  dagre.layout(nodes, edges, { ranksep: 16, nodesep: 18, edgesep: 14 }, {});
  const places = nodes.map(({ x, y, width, height }) => ({ left: x - width / 2, top: y - height / 2, width, height }));
  const routes = edges.map((edge) => edge.points);
  fitFrames(boxes, places, routes.flat());
  return { places, routes };
}

export function asOutline(boxes) {
  const placeOf = new Map();
  const routes = [];
  boxes.forEach((box, row) => {
    const above = placeOf.get(box.parent);
    const [left, top] = [above ? above.left + INDENT : 0, row * (ROW_HEIGHT + 6)];
    placeOf.set(box.id, { left, top, height: ROW_HEIGHT });
    if (above)
      routes.push([
        { x: left - INDENT / 2, y: above.top + ROW_HEIGHT },
        { x: left, y: top + ROW_HEIGHT / 2 },
      ]);
  });
  const places = [...placeOf.values()];
  const right = places.reduce((most, { left }, row) => Math.max(most, left + boxWidth(boxes[row])), 260);
  return { places: places.map((place) => ({ ...place, width: right - place.left })), routes };
}

/** Dagre leaves no room for a frame's caption, and too much at its sides. This makes the one and takes the other. */
function fitFrames(boxes, places, points) {
  const inside = groupBy(boxes.keys(), (place) => boxes[place].parent);
  const frames = [...boxes.keys()].filter((place) => boxes[place].open).reverse(); // inner ones first
  const held = (frame) => inside.get(boxes[frame].id).map((place) => places[place]);
  const captionsAbove = new Map();
  for (const frame of frames) {
    const top = Math.min(...held(frame).map((each) => each.top));
    const captions = 1 + Math.max(...held(frame).map((each) => (each.top === top && each.captions) || 0));
    Object.assign(places[frame], { top, captions });
    captionsAbove.set(top, Math.max(captions, captionsAbove.get(top) ?? 0));
  }
  const lowered = (y) =>
    [...captionsAbove].reduce((sum, [top, captions]) => sum + (y >= top - 0.5 ? captions * (FRAME_CAPTION - 3) : 0), y);
  for (const point of points) point.y = lowered(point.y);
  for (const place of places) place.top = lowered(place.top);
  for (const frame of frames) {
    const bound = (pick, edge) => pick(...held(frame).map(edge));
    const left = bound(Math.min, (each) => each.left) - FRAME_PADDING;
    const top = bound(Math.min, (each) => each.top) - FRAME_CAPTION;
    const width = bound(Math.max, (each) => each.left + each.width) + FRAME_PADDING + 2 - left;
    Object.assign(places[frame], {
      left,
      top,
      width,
      height: bound(Math.max, (each) => each.top + each.height) + FRAME_PADDING - top,
    });
  }
}
