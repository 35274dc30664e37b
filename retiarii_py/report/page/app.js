// Starts the page: reads the run, draws every section, and follows the server if there is one.

import { drawChoices } from './choices.js';
import { drawComparison } from './compare.js';
import { button, byId, goTo, isDark, keepingPlace, refill } from './dom.js';
import { drawLineage } from './lineage.js';
import { drawProgress } from './progress.js';
import { drawReplay } from './replay.js';
import { run, setRun } from './run.js';
import { drawSettling } from './settling.js';
import { drawFailures, drawSpace, drawSummary } from './summary.js';
import { drawTable } from './table.js';

const POLL_MILLISECONDS = 1500;
const MANY_TRIALS = 1000;
const FIRST_SCREEN = [drawSummary, drawFailures, drawSpace, drawTable, drawProgress, drawSettling];
const FURTHER_DOWN = [drawReplay, drawLineage, drawComparison, drawChoices];

const painted = () => new Promise((resolve) => setTimeout(resolve, 30));

/** A large run is drawn a section at a time, so that its first screen shows early. The body says when each part was. */
async function drawPage() {
  const isLarge = run.trials.length > MANY_TRIALS;
  keepingPlace(() => FIRST_SCREEN.forEach(attempt));
  if (isLarge) await painted();
  document.body.dataset.shownAt ??= performance.now();
  for (const draw of FURTHER_DOWN) {
    keepingPlace(() => attempt(draw));
    if (isLarge) await painted();
  }
  const visible = [...document.querySelectorAll('section:not([hidden])')];
  refill(
    byId('sections'),
    visible.map(({ id }) =>
      button(byId(id).querySelector('h2').textContent, () => goTo(id), { class: 'quiet', 'data-key': id }),
    ),
  );
  document.body.dataset.drawnAt = performance.now();
}

/** If one section fails, the others are still worth having. */
function attempt(draw) {
  try {
    draw();
  } catch (error) {
    reportError(error);
  }
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? 'dark' : 'light';
  byId('theme').textContent = dark ? 'Light theme' : 'Dark theme';
  if (run) drawPage();
}

/** A large run is stored as gzip in base64. */
function unpacked(text) {
  const letters = atob(text);
  const data = new Uint8Array(letters.length).map((_, at) => letters.charCodeAt(at));
  return new Response(new Blob([data]).stream().pipeThrough(new DecompressionStream('gzip'))).json();
}

async function follow(latest, version) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const response = await fetch('run.json', { headers: { 'If-None-Match': version } }).catch(() => undefined);
    const content = response?.status === 200 && (await response.json().catch(() => undefined));
    if (content) {
      version = response.headers.get('ETag');
      latest = content;
    }
    const answers = Boolean(content) || response?.status === 304;
    if (!answers && !latest.live) return;
    if (content || run.following !== (answers && latest.live)) {
      setRun(latest, answers);
      await drawPage();
    }
  }
}

const prefersDark = matchMedia('(prefers-color-scheme: dark)');
prefersDark.addEventListener('change', () => setTheme(prefersDark.matches));
byId('theme').addEventListener('click', () => setTheme(!isDark()));
setTheme(prefersDark.matches);

const source = byId('run');
const stored = 'packed' in source.dataset ? await unpacked(source.textContent) : JSON.parse(source.textContent);
setRun({ ...stored, written: source.dataset.written }, 'version' in source.dataset);
drawPage();
if (source.dataset.version) follow(stored, `"${source.dataset.version}"`);
