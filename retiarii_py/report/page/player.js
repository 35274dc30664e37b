// Controls that step, scrub and play through a sequence.

import { button, html } from './dom.js';

const PLAY_MILLISECONDS = 900;

export class Player {
  /** `show(position)` draws one position, and returns the text for the counter. */
  constructor(container, noun, show) {
    this.show = show;
    this.slider = html('input', {
      type: 'range',
      min: 0,
      'aria-label': noun,
      oninput: () => this.seek(this.slider.valueAsNumber),
    });
    this.slider.addEventListener('keydown', (event) => {
      if (event.key !== ' ') return;
      event.preventDefault();
      this.toggle();
    });
    this.back = button('‹', () => this.seek(this.position - 1), { 'aria-label': `Previous ${noun.toLowerCase()}` });
    this.forth = button('›', () => this.seek(this.position + 1), { 'aria-label': `Next ${noun.toLowerCase()}` });
    this.play = button('Play', () => this.toggle(), { class: 'play' });
    this.counter = html('output');
    container.append(this.back, this.play, this.forth, this.slider, this.counter);
  }

  /** Takes a sequence of `length` positions. It stays where it was, unless that was the end or `restart` is set. */
  load(length, restart = false) {
    const atEnd = restart || this.position === this.last;
    if (restart) this.pause();
    this.slider.max = this.last = length - 1;
    this.moveTo(atEnd ? this.last : this.position);
  }

  seek(position) {
    this.pause();
    this.moveTo(position);
  }

  moveTo(position) {
    this.slider.value = this.position = Math.max(0, Math.min(this.last, position));
    this.back.ariaDisabled = this.position === 0;
    this.forth.ariaDisabled = this.position === this.last;
    this.counter.textContent = this.slider.ariaValueText = this.show(this.position);
  }

  toggle() {
    if (this.timer) return this.pause();
    this.play.textContent = 'Pause';
    const advance = (position) => {
      this.moveTo(position);
      if (this.position === this.last) this.pause();
      else this.timer = setTimeout(() => advance(this.position + 1), PLAY_MILLISECONDS);
    };
    advance(this.position === this.last ? 0 : this.position + 1);
  }

  pause() {
    clearTimeout(this.timer);
    this.timer = null;
    this.play.textContent = 'Play';
  }
}
