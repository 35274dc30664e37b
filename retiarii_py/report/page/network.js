// One network in a figure: as a dataflow graph if one is stored, and otherwise as the tree of its choices.

import { markChanges } from './changes.js';
import { drawDiagram } from './diagram.js';
import { groupBy } from './dom.js';
import { blank, canvasOf } from './figures.js';
import { isChain, modulesOf, modulesToOpen, operationsOf } from './folding.js';
import { bytes, count, decimal, pathTail, plural, shortened, tail } from './format.js';
import { labelNumber } from './history.js';
import { hasGraph, whyNoPicture } from './pictures.js';
import { optionText, run } from './run.js';

const MOST_UNGROUPED = 18;
const LONGEST_TITLE = 48;
const OTHER_VERSION = 'was drawn by another version of retiarii-py';

export class NetworkFigure {
  constructor(id) {
    this.id = id;
    this.toggled = new Map();
  }

  /**
   * `shown` and `other` each have a `sample` and perhaps a `frame`; what differs from `other` is marked, and with
   * `showsRemoved` what only `other` has is drawn too. `view` is 'folded', 'unfolded' or 'choices'. It scrolls to the
   * first mark, unless the `key` is that of the last drawing.
   */
  draw(request, key) {
    const follow = key !== this.key;
    Object.assign(this, { request, key });
    const { shown, title, view = 'folded' } = request;
    const asGraph = hasGraph(shown.frame) && view !== 'choices';
    const { boxes, arrows, note, hint } = asGraph ? this.graph(request) : this.choices(request);
    const canvas = canvasOf(this.id, 'diagram', { title, note, hint });
    try {
      drawDiagram(canvas, boxes, arrows, { description: title, follow });
    } catch (error) {
      // Or the last network would stay, under this one's title.
      blank(this.id, `This network could not be laid out. ${error}`, title);
      reportError(error);
    }
  }

  toggler(id, open) {
    return () => {
      this.toggled.set(id, !open);
      this.draw(this.request, this.key);
    };
  }

  graph({ shown, other, otherName, view, showsRemoved }) {
    const own = operationsOf(shown.frame);
    const isComparable = hasGraph(other?.frame) && other.frame.traced === shown.frame.traced;
    const merged = isComparable && markChanges(own, operationsOf(other.frame));
    const operations = merged && showsRemoved ? merged : own;
    const root = modulesOf(operations);
    const suggested = modulesToOpen(root);
    const boxes = [];
    const boxOf = new Map();
    const visit = (item, parent) => {
      const open = item.parts && (this.toggled.get(item.id) ?? (view === 'unfolded' || suggested.has(item.id)));
      boxes.push({
        ...describe(item, open),
        id: item.id,
        parent,
        open,
        expanded: open,
        toggle: item.parts && this.toggler(item.id, open),
      });
      if (open) item.parts.forEach((part) => visit(part, item.id));
      else item.operations.forEach((operation) => boxOf.set(operation, item.id));
    };
    root.parts.forEach((part) => visit(part));
    const most = boxes.reduce((top, box) => (box.open ? top : Math.max(top, box.kept)), 1);
    for (const box of boxes) box.load = box.kept / most;

    const links = linksOf(operations, showsRemoved)
      .map(({ from, to, state }) => ({ from: boxOf.get(from), to: boxOf.get(to), state }))
      .filter(({ from, to }) => from !== to);
    const arrows = [...groupBy(links, (link) => `${link.from}\n${link.to}`).values()].map(
      (alike) => alike.find((link) => link.state === 'new') ?? alike.find((link) => !link.state) ?? alike[0],
    );
    let verdict = merged ? `Against ${otherName}: ${verdictOn(merged, showsRemoved) ?? sameness(shown, other)}. ` : '';
    const hasOther = hasGraph(other?.frame);
    if (other && !merged) verdict = `Nothing is marked: ${otherName} ${hasOther ? OTHER_VERSION : 'has no graph'}. `;
    const remedy = other && !hasOther ? whyNoPicture(other.owner, other.frame, 'graph', other.isBetween) : '';
    return {
      boxes,
      arrows,
      note: `${verdict}Boxes show the memory kept for backward and the output's shape.`,
      hint: `${boxes.some((box) => box.toggle && !box.open) ? 'Click a stack to unfold it.' : ''} ${remedy}`.trim(),
    };
  }

  choices({ shown, other, otherName, touched, view, showsRemoved }) {
    const { sample } = shown;
    const isMarked = (label) => label === touched || Boolean(other && other.sample.get(label) !== sample.get(label));
    const guardOf = (label) =>
      run.labels[label].when
        ?.flatMap((guards) => guards.flatMap((guard) => guard.labels).reverse())
        .map(labelNumber)
        .find((each) => each !== label && sample.has(each));
    const boxes = [
      {
        id: 'root',
        title: shortened(run.model?.class ?? 'Space', 30),
        figure: plural(sample.size, 'choice'),
        plain: true,
      },
    ];
    const below = groupBy(sample.keys(), guardOf);
    const family = (label) => [label, ...(below.get(label) ?? []).flatMap(family)];
    const add = (label, parent) => {
      boxes.push({ id: label, parent, ...describeChoice(label, sample.get(label)), marked: isMarked(label) });
      for (const child of below.get(label) ?? []) add(child, label);
    };
    const groups = groupBy(below.get(undefined) ?? [], (label) =>
      sample.size > MOST_UNGROUPED ? moduleOfChoice(label) : '',
    );
    for (const [module, labels] of groups) {
      const id = module && labels.length > 1 && groups.size > 1 ? `module ${module}` : 'root';
      const members = labels.flatMap(family);
      const open = id === 'root' || (this.toggled.get(id) ?? (view === 'unfolded' || members.some(isMarked)));
      if (id !== 'root') {
        boxes.push({
          id,
          parent: 'root',
          title: shortened(module, 30),
          figure: plural(members.length, 'choice'),
          plain: true,
          marked: !open && members.some(isMarked),
          toggle: this.toggler(id, open),
          expanded: open,
        });
      }
      if (open) labels.forEach((label) => add(label, id));
    }
    const lacking = [shown, other].find((each) => each && !hasGraph(each.frame));
    const note = boxes.some((box) => box.marked) ? `Orange: chosen anew, or differently from ${otherName}.` : '';
    const isAsked = view === 'choices' && (showsRemoved || !lacking);
    return { boxes, note, hint: isAsked ? '' : whyNoGraph(lacking) };
  }
}

const linksOf = (operations, withLost) =>
  operations.flatMap((to) => [
    ...to.inputs.map((from) => ({ from, to, state: to.newInputs.includes(from) ? 'new' : undefined })),
    ...(withLost ? to.lostInputs : []).map((from) => ({ from, to, state: 'lost' })),
  ]);

/** What `markChanges` found, if anything, in words that are also the picture's key. */
function verdictOn(operations, showsRemoved) {
  const present = operations.filter((operation) => !operation.removed);
  const changed = present.filter((operation) => operation.changed).length;
  const removed = operations.length - present.length;
  const added = present.flatMap((operation) => operation.newInputs).length;
  const cut = present.flatMap((operation) => operation.lostInputs).filter((input) => !input.removed).length;
  const gone = showsRemoved ? 'removed (dashed)' : 'fewer';
  const parts = [
    changed && `${plural(changed, 'operation')} changed (orange)`,
    removed && `${plural(removed, 'operation')} ${gone}`,
    added && `${plural(added, 'new link')} (orange)`,
    cut && `${plural(cut, 'link')} ${gone}`,
  ].filter(Boolean);
  if (parts.length) return parts.join(', ');
  return present.some((operation) => operation.reshaped) ? 'other shapes (orange)' : undefined;
}

/** A choice may change only what has no box, such as which token is pooled, a mask, or the rotary angles. */
function sameness(shown, other) {
  const isAlike = [...shown.sample].every(([label, option]) => other.sample.get(label) === option);
  return isAlike ? 'the same operations' : 'the same operations, but slices and constants are not drawn';
}

/** A short chain of layers is spelled out, and a stack of like parts says how many they are. */
function boxTitle(item) {
  const { parts, operations } = item;
  if (!parts) return item.name;
  const present = parts.filter((part) => part.operations.some((operation) => !operation.removed));
  const names = (present.length ? present : parts).map((part) => part.name);
  if (names.length > 1 && new Set(names).size === 1) return `${names.length} × ${names[0]}`;
  const chain = operations.map((operation) => operation.name).join(' › ');
  const hasLayer = operations.some((operation) => operation.kind === 'layer'); // else it is one, such as attention
  return hasLayer && isChain(item) && chain.length <= LONGEST_TITLE ? chain : item.name;
}

/** A number drawn from a range has many digits. The tooltip keeps them. */
const rounded = (settings) => settings.replace(/\d+\.\d{5,}(e-\d+)?/g, (number) => decimal(Number(number), 4));

function describe(item, isOpen) {
  const { parts, kind, path } = item;
  const removed = item.operations.every((operation) => operation.removed);
  const operations = item.operations.filter((operation) => removed || !operation.removed);
  const isRewired = (operation) =>
    [...operation.newInputs, ...operation.lostInputs].some((input) => item.operations.includes(input));
  const hidesChange = !removed && (operations.length < item.operations.length || operations.some(isRewired));
  const total = (name) => operations.reduce((sum, operation) => sum + operation[name], 0);
  const last = operations.at(-1);
  const shapes = last.shapes.map((shape) => shape.join('×') || 'scalar').join(', ');
  const changes = new Set(operations.map((operation) => operation.newSettings).filter(Boolean));
  const [shared] = changes.size === 1 && !isOpen ? changes : [];
  // A bare number says nothing of a whole stack.
  const newSettings = shared && (!parts || shared.includes('=')) && rounded(shared);
  const facts = [
    `${item.name}${item.settings ? `(${item.settings})` : ''}`,
    path,
    removed && 'removed in this step',
    parts && plural(operations.length, 'operation'),
    `output ${shapes}`,
    !removed && `${bytes(total('kept'))} kept for backward`,
    !removed && `${count(total('params'))} parameters, ${count(total('flops'))} FLOPs`,
  ];
  return {
    title: shortened(boxTitle(item), LONGEST_TITLE),
    figure: total('kept') ? bytes(total('kept')) : '',
    subtitle: [kind === 'input' ? 'input' : pathTail(path, isOpen ? 48 : 26), newSettings && shortened(newSettings, 44)]
      .filter(Boolean)
      .join(' · '),
    subfigure: shortened(shapes, 30),
    subfigureMarked: last.reshaped,
    marked: hidesChange || operations.some((operation) => operation.changed),
    rewired: operations.some((operation) => operation.newInputs.length > 0),
    removed,
    plain: kind !== undefined && kind !== 'layer',
    kept: total('kept'),
    tooltip: facts.filter(Boolean).join('\n'),
  };
}

function describeChoice(number, option) {
  const label = run.labels[number];
  const chosen = optionText(number, option);
  const offered = `${label.kind === 'input' ? 'of the inputs' : 'of'} ${(label.candidates ?? label.options).join(', ')}`;
  return {
    title: `${tail(label.name, 34)} = ${shortened(chosen, 26)}`,
    figure: shortened(offered, 36),
    tooltip: `${label.name} = ${chosen}\n${offered}`,
  };
}

/** The top module that a choice sits in. A mutator's labels end in the path of the module that it edits. */
function moduleOfChoice(number) {
  const { places, name } = run.labels[number];
  const parts = (places?.[0] || name.split('/')[1] || '').split('.');
  const numberedAt = parts.findIndex((part, depth) => /\d$/.test(part) && depth < parts.length - 1);
  return parts.slice(0, Math.max(0, numberedAt) + 1).join('.');
}

function whyNoGraph({ frame, owner, isBetween }) {
  const network = isBetween ? 'this step' : `trial ${owner.id}`;
  return `Drawn from the choices, since ${network} has no graph. ${whyNoPicture(owner, frame, 'graph', isBetween)}`;
}
