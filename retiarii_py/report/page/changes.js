// What differs between two graphs: operations that are new, set differently or gone, and links that are new.

const MOST_PAIRS = 10_000_000;

/**
 * Sets `changed`, `reshaped` and `newSettings` on each of `operations`, and its `newInputs` and `lostInputs`.
 * Returns the operations with those of `others` that are gone among them, in their old places and marked `removed`.
 */
export function markChanges(operations, others) {
  const twins = aligned(operations, others);
  for (const operation of operations) {
    const twin = twins.get(operation);
    const isNew = (input) => (twin ? twins.has(input) && !twin.inputs.includes(twins.get(input)) : twins.has(input));
    operation.changed = !twin || twin.settings !== operation.settings || twin.params !== operation.params;
    operation.newSettings = twin && settingsNotIn(twin.settings, operation.settings);
    operation.reshaped = Boolean(twin) && String(twin.shapes) !== String(operation.shapes);
    operation.newInputs = twin || operation.inputs.length > 1 ? operation.inputs.filter(isNew) : [];
    operation.lostInputs = twin?.inputs ?? [];
  }
  const successors = new Map([...twins].map(([operation, twin]) => [twin, operation]));
  const merged = withRemoved(operations, others, twins, successors);
  for (const operation of merged) {
    const earlier = operation.lostInputs.map((input) => successors.get(input));
    operation.lostInputs = earlier.filter((input) => input && !operation.inputs.includes(input));
  }
  return merged;
}

function settingsNotIn(earlier, settings) {
  const listed = (text) => text.split(/, (?![^(]*\))/); // a comma inside brackets parts nothing
  const known = listed(earlier);
  return listed(settings)
    .filter((setting) => !known.includes(setting))
    .join(', ');
}

/** Where new operations have taken the place of old ones, the old ones count as replaced and are left out. */
function withRemoved(operations, others, twins, successors) {
  const merged = [];
  let next = 0;
  let isReplaced = false;
  const passOver = (end) => {
    for (const gone of isReplaced ? [] : others.slice(next, end)) {
      const nothing = { kept: 0, flops: 0, params: 0, inputs: [], newInputs: [] };
      successors.set(gone, { ...gone, ...nothing, id: `${gone.id} removed`, removed: true, lostInputs: gone.inputs });
      merged.push(successors.get(gone));
    }
    next = end + 1;
    isReplaced = false;
  };
  for (const operation of operations) {
    if (twins.has(operation)) passOver(others.indexOf(twins.get(operation), next));
    else isReplaced = true;
    merged.push(operation);
  }
  passOver(others.length);
  return merged;
}

/** For graphs too large for `aligned`, such as an unrolled loop's: twins have the same id, and keep their order. */
function alignedByIds(operations, others) {
  const places = new Map(others.map((other, place) => [other.id, place]));
  const twins = new Map();
  let last = -1;
  for (const operation of operations) {
    if (!(places.get(operation.id) > last)) continue;
    last = places.get(operation.id);
    twins.set(operation, others[last]);
  }
  return twins;
}

/** A map from operations to their twins in `others`: the longest common subsequence, in which layers count double. */
function aligned(operations, others) {
  const isAlike = (a, b) => a.name === b.name && a.path === b.path;
  const twins = new Map();
  let start = 0;
  for (; start < Math.min(operations.length, others.length) && isAlike(operations[start], others[start]); start++)
    twins.set(operations[start], others[start]);

  const ours = operations.slice(start);
  const theirs = others.slice(start);
  if (ours.length * theirs.length > MOST_PAIRS) return alignedByIds(operations, others);
  const longest = Array.from({ length: ours.length + 1 }, () => new Uint16Array(theirs.length + 1));
  const paired = (i, j) =>
    isAlike(ours[i], theirs[j]) ? longest[i + 1][j + 1] + (ours[i].kind === 'layer' ? 2 : 1) : 0;
  for (let i = ours.length - 1; i >= 0; i--) {
    for (let j = theirs.length - 1; j >= 0; j--)
      longest[i][j] = Math.max(paired(i, j), longest[i + 1][j], longest[i][j + 1]);
  }
  for (let i = 0, j = 0; longest[i][j] > 0;) {
    if (paired(i, j) === longest[i][j]) twins.set(ours[i++], theirs[j++]);
    else if (longest[i + 1][j] === longest[i][j]) i++;
    else j++;
  }
  return twins;
}
