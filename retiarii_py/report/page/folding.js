// A stored graph as nested modules, and which modules to show open.

import { nodesOf } from './pictures.js';

const COMFORTABLE = 26; // boxes that opening a whole level of modules may lead to
const CROWDED = 48; // and those that opening up a change may lead to
const LONGEST_RUN = 40; // parts of one module; more are split into groups

/** The operations of a frame, in order, each with an `id` and its `inputs`. */
export function operationsOf(frame) {
  const seen = new Map();
  const operations = [];
  for (const { back, ...node } of nodesOf(frame)) {
    const inputs = back.map((distance) => operations[operations.length - distance]);
    operations.push({
      ...node,
      id: numbered(seen, `${node.path}:${node.name}`),
      inputs,
      newInputs: [],
      lostInputs: [],
    });
  }
  return operations;
}

/** A name that is unique, and the same in a neighbouring network. */
function numbered(seen, name) {
  seen.set(name, (seen.get(name) ?? 0) + 1);
  return `${name}#${seen.get(name)}`;
}

/** The tree of modules. A module that runs twice appears twice, so folding one never makes a cycle. */
export function modulesOf(operations) {
  const seen = new Map();
  const root = { id: '', parts: [] };
  const stack = [root];
  for (const operation of operations) {
    const names = operation.path ? operation.path.split('.') : [];
    const owners = names
      .map((_, end) => names.slice(0, end + 1).join('.'))
      .slice(0, operation.kind === 'layer' ? -1 : undefined);
    const parted = owners.findIndex((path, depth) => stack[depth + 1]?.path !== path);
    stack.length = 1 + (parted < 0 ? owners.length : parted);
    for (let depth = stack.length - 1; depth < owners.length; depth++) {
      const module = {
        id: numbered(seen, owners[depth]),
        path: owners[depth],
        name: operation.classes[depth],
        parts: [],
      };
      stack.at(-1).parts.push(module);
      stack.push(module);
    }
    stack.at(-1).parts.push(operation);
  }
  return tidied(root, true);
}

/** Drops modules that hold one part, splits long ones, and lists each module's `operations`. */
function tidied(item, isRoot = false) {
  if (!item.parts) return Object.assign(item, { operations: [item] });
  let parts = item.parts.map((part) => tidied(part));
  if (parts.length === 1 && !isRoot) return parts[0];
  const holding = (module, held) => ({ ...module, parts: held, operations: held.flatMap((part) => part.operations) });
  if (parts.length > LONGEST_RUN) {
    const size = Math.ceil(Math.sqrt(parts.length));
    parts = Array.from({ length: Math.ceil(parts.length / size) }, (_, place) => {
      const held = parts.slice(place * size, (place + 1) * size);
      return holding(
        {
          id: `${item.id}/${place}`,
          path: item.path ?? '',
          name: `Parts ${place * size + 1}–${place * size + held.length}`,
        },
        held,
      );
    });
  }
  return holding(item, parts);
}

/** A short straight run of operations, which one box can spell out. */
export const isChain = ({ operations }) =>
  operations.length <= 3 &&
  operations.every(
    (each, place) => place === 0 || String(each.inputs.map((input) => input.id)) === operations[place - 1].id,
  );

/** The ids of the modules to open: those around a change first, then level by level while the picture stays small. */
export function modulesToOpen(root) {
  const open = new Set();
  let boxes = root.parts.length;
  const inner = (modules) => modules.flatMap((module) => module.parts).filter((part) => part.parts && !isChain(part));
  const openWithin = (modules, most) => {
    const closed = modules.filter((module) => !open.has(module.id));
    const more = closed.reduce((sum, module) => sum + module.parts.length - 1, 0);
    if (boxes + more > most) return false;
    boxes += more;
    closed.forEach((module) => open.add(module.id));
    return true;
  };
  const isTouched = (each) => each.changed || each.removed || each.newInputs.length + each.lostInputs.length > 0;
  const isPartly = ({ operations }) => operations.some(isTouched) && !operations.every((each) => each.removed);
  const changed = (modules) => modules.filter(isPartly);
  for (let level = inner([root]); level.length && openWithin(level, COMFORTABLE);) level = inner(level);
  for (let level = changed(inner([root])); level.length && openWithin(level, CROWDED);) level = changed(inner(level));
  return open;
}
