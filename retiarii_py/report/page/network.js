// One network in a figure: as a dataflow graph if one is stored, and otherwise as the tree of its choices.

import { drawDiagram } from './diagram.js';
import { groupBy } from './dom.js';
import { canvasOf } from './figures.js';
import { isChain, markChanges, modulesOf, modulesToOpen, operationsOf } from './folding.js';
import { bytes, count, plural, shortened, tail } from './format.js';
import { labelNumber } from './history.js';
import { optionText, run } from './run.js';

const MOST_UNGROUPED = 18;

export class NetworkFigure {
  constructor(id) {
    this.id = id;
    this.toggled = new Map();
  }

  /**
   * `shown` and `other` each have a `sample` and perhaps a `frame`; what differs from `other` is marked. `view` is
   * 'folded', 'unfolded' or 'choices'. It scrolls to the first mark, unless the `key` is that of the last drawing.
   */
  draw(request, key) {
    const follow = key !== this.key;
    Object.assign(this, { request, key });
    const { shown, title, view = 'folded' } = request;
    const asGraph = shown.frame?.nodes?.length && view !== 'choices';
    const { boxes, arrows, note } = asGraph ? this.graph(request) : this.choices(request);
    const canvas = canvasOf(this.id, 'diagram', { title, note });
    drawDiagram(canvas, boxes, arrows, { description: title, follow });
  }

  toggler(id, open) {
    return () => {
      this.toggled.set(id, !open);
      this.draw(this.request, this.key);
    };
  }

  graph({ shown, other, otherName, view }) {
    const operations = operationsOf(shown.frame);
    const fewer = other?.frame?.nodes ? markChanges(operations, operationsOf(other.frame)) : 0;
    const root = modulesOf(operations);
    const suggested = modulesToOpen(root);
    const boxes = [];
    const boxOf = new Map();
    const visit = (item, parent) => {
      const open = item.parts && (this.toggled.get(item.id) ?? (view === 'unfolded' || suggested.has(item.id)));
      boxes.push({
        ...describe(item),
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

    const links = operations.flatMap((operation) =>
      operation.inputs.map((input) => ({ from: boxOf.get(input), to: boxOf.get(operation) })),
    );
    const arrows = [...groupBy(links, (link) => `${link.from}\n${link.to}`).values()]
      .map(([link]) => link)
      .filter(({ from, to }) => from !== to);
    const changed = operations.filter((operation) => operation.changed).length;
    const changes = [changed && `${plural(changed, 'operation')} changed (orange)`, fewer && `${fewer} fewer in all`];
    const verdict = other?.frame?.nodes
      ? `Against ${otherName}: ${changes.filter(Boolean).join(', ') || 'the same operations'}. `
      : '';
    return {
      boxes,
      arrows,
      note: `${verdict}Boxes show the memory kept for backward and the output's shape. Click a stack to unfold it.`,
    };
  }

  choices({ shown, other, touched, view }) {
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
    return { boxes, note: view === 'choices' ? '' : whyNoGraph(shown) };
  }
}

function describe(item) {
  const { operations, parts, kind, path } = item;
  const total = (name) => operations.reduce((sum, operation) => sum + operation[name], 0);
  const last = operations.at(-1);
  const shapes = last.shapes.map((shape) => shape.join('×') || 'scalar').join(', ');
  const title = parts && isChain(item) ? operations.map((operation) => operation.name).join(' › ') : item.name;
  const facts = [
    `${item.name}${item.settings ? `(${item.settings})` : ''}`,
    path,
    parts && plural(operations.length, 'operation'),
    `output ${shapes}`,
    `${bytes(total('kept'))} kept for backward`,
    `${count(total('params'))} parameters, ${count(total('flops'))} FLOPs`,
  ];
  return {
    title: shortened(title, 48),
    figure: total('kept') ? bytes(total('kept')) : '',
    subtitle: kind === 'input' ? 'input' : tail(path, 36),
    subfigure: shortened(shapes, 30),
    subfigureMarked: last.reshaped,
    marked: operations.some((operation) => operation.changed),
    plain: kind !== undefined && kind !== 'layer',
    kept: total('kept'),
    tooltip: facts.filter(Boolean).join('\n'),
  };
}

function describeChoice(number, option) {
  const label = run.labels[number];
  const chosen =
    optionText(number, option) +
    (label.types?.[option] && /^\d+$/.test(optionText(number, option)) ? ` (${label.types[option]})` : '');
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

function whyNoGraph({ frame, owner }) {
  if (frame?.problem) return `Drawn from its choices, since it could not be traced. ${frame.problem}`;
  if (!run.profiled) return 'Drawn from its choices. A dataflow graph needs example inputs: set config.profiler.';
  return `Drawn from its choices. exp.report(trials=[${owner.id}]) adds the dataflow graph.`;
}
