// Building elements. Text only ever enters the page as text nodes and attribute values, never as markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name.slice('on'.length), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

export const button = (text, onclick, attributes = {}) =>
  html('button', { type: 'button', onclick, ...attributes }, text);

/**
 * Replaces the children, but for those that are there already: they stay untouched, and so keep their scroll position
 * and selection. The keyboard's focus stays on the element with the same `data-key`.
 */
export function refill(parent, ...children) {
  const focused = document.activeElement;
  const key = parent.contains(focused) ? focused.dataset.key : undefined;
  const wanted = present(children);
  const kept = new Set(wanted);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else if (next) next.before(child);
    else parent.append(child);
  }
  if (key === undefined || document.activeElement === focused) return;
  [...parent.querySelectorAll('[data-key]')].find((each) => each.dataset.key === key)?.focus({ preventScroll: true });
}

/** The child of `parent` that was made for `signature`, or else a new one from `make`. It is for `refill`. */
export function reused(parent, signature, make) {
  const text = JSON.stringify(signature);
  return [...parent.children].find((child) => child.signature === text) ?? Object.assign(make(), { signature: text });
}

/** Runs `redraw`, and scrolls so that what the reader is at stays in its place on the screen. */
export function keepingPlace(redraw) {
  const topOf = (element) => element.getBoundingClientRect().top;
  const isOnScreen = (element) => element.getBoundingClientRect().bottom > 0 && topOf(element) < innerHeight;
  const marks = ['main :focus', '.details, details[open]', 'section'].flatMap((selector) =>
    [...document.querySelectorAll(selector)].filter(isOnScreen).map((element) => [element, topOf(element)]),
  );
  const wasAtTheTop = scrollY === 0;
  redraw();
  const [element, top] = marks.find(([each]) => each.isConnected) ?? [];
  if (element && !wasAtTheTop) scrollBy(0, topOf(element) - top);
}

/** Gives a `select` its `[value, text]` options, unless it has them: a list that is open must not be replaced. */
export function offer(select, options, selected = select.value) {
  const offered = JSON.stringify(options);
  if (select.offered !== offered) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.offered = offered;
  select.value = selected;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

export const tile = (name, value, remark = '', tone = null) =>
  html(
    'div',
    {},
    html('dt', {}, name),
    html('dd', { class: 'value' }, value),
    html('dd', {}, html('span', { class: tone }, remark)),
  );

export function goTo(id) {
  const section = byId(id);
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

/** Asks another part of the page to show a trial. `what` is 'replay' or 'compare'. */
export const ask = (what, trial) => document.dispatchEvent(new CustomEvent(what, { detail: trial.id }));

const colours = new Map();

/** A colour of the style sheet in the present theme. It is remembered, since asking makes the browser restyle. */
export function colour(name) {
  const key = `${isDark()} ${name}`;
  if (!colours.has(key))
    colours.set(key, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
  return colours.get(key);
}

export const isDark = () => document.documentElement.dataset.theme === 'dark';

export const groupBy = (items, keyOf) => {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
};
