// One session on the server, with all that the page has seen of it. A fork is another branch.

import { call } from "./api.js";
import { flat, frameAxis, framesOf, stack, withBatch, withoutBatch } from "./tensors.js";

const KEPT_POINTS = 600;
const MAX_UNITS = 1024;

export class Branch {
  id = null;
  nextStep = 0;
  /** Each is {frame, outputs: a Map of numbers by output, label, state: numbers by layer}. */
  points = [];
  /** All of them, without their states. */
  results = [];
  /** The frames that the server has forecast after the last one. */
  forecast = [];
  framesSent = 0;
  /** The branch's data, and how far into it the session has got. */
  text = "";
  cursor = 0;
  #once = "";
  #recent = [];
  #unanswered = null;

  constructor(title, model, windowLength) {
    Object.assign(this, { title, model, windowLength });
    this.timed = model.inputs.filter((tensor) => frameAxis(tensor, windowLength) >= 0);
    this.untimed = model.inputs.filter((tensor) => !this.timed.includes(tensor));
  }

  get live() {
    return this.timed.length > 0 && Boolean(this.model.streams || this.windowLength);
  }

  frameCount(data) {
    const wrong = this.timed.find((tensor) => !Array.isArray(data.get(tensor.name)));
    if (wrong) throw new Error(`Input "${wrong.name}" must be a list of frames.`);
    const counts = new Set(this.timed.map((tensor) => data.get(tensor.name).length));
    if (counts.size > 1) throw new Error("The inputs must have equally many frames.");
    return [...counts][0];
  }

  /** `ahead` is how many frames to forecast. */
  async step(data, ahead) {
    const once = Object.fromEntries(this.untimed.map(({ name }) => [name, data.get(name)]));
    await this.#open(once);
    const frame = this.timed.map(({ name }) => data.get(name)[this.cursor]);
    const generate = ahead && this.framesSent + 1 >= this.model.generates.after ? this.#generate(frame, ahead) : undefined;
    // A step that got no answer may have been applied, so it is sent again as it was.
    this.#unanswered ??= { inputs: this.#laidOut([frame]), step: this.nextStep, generate };
    const reply = await call("POST", `${this.#path}/steps`, this.#unanswered).catch((error) => {
      if (error.code !== "unreachable") this.#unanswered = null;
      throw error;
    });
    this.#unanswered = null;
    this.forecast = reply.generated ?? [];
    this.nextStep += 1;
    this.cursor += 1;
    this.#recent = this.windowLength ? [...this.#recent, frame].slice(-this.windowLength) : [];
    const outputs = new Map();
    for (const tensor of this.model.outputs.filter(({ name }) => Object.hasOwn(reply.outputs, name))) {
      outputs.set(tensor.name, framesOf(tensor, reply.outputs[tensor.name]).at(-1));
    }
    const point = { frame: this.framesSent++, outputs, labels: lastLabels(reply.labels), state: [] };
    this.points = [...this.points, point].slice(-KEPT_POINTS);
    this.results.push({ ...point });
    if (this.model.streams) point.state = this.#units(await this.#hiddenState(once));
  }

  /** For a model that does not stream: one call on the whole of the data. */
  async runWhole(data) {
    const inputs = this.model.inputs.map((tensor) => {
      const axis = Math.max(0, frameAxis(tensor, null));
      const value = axis ? stack(data.get(tensor.name), axis) : data.get(tensor.name);
      return [tensor.name, withBatch(tensor, value)];
    });
    const reply = await call("POST", "predict", { model: this.model.name, version: this.model.version, inputs: Object.fromEntries(inputs) });
    const frames = this.model.outputs.map((t) => [t.name, framesOf(t, withoutBatch(t, reply.outputs[t.name]))]);
    this.framesSent = Math.max(...frames.map(([, values]) => values.length));
    this.points = Array.from({ length: this.framesSent }, (_, frame) => ({
      frame,
      outputs: new Map(frames.map(([name, values]) => [name, values.at(frame - this.framesSent)])),
      labels: new Map(Object.entries(reply.labels ?? {}).map(([name, all]) => [name, flat(all).at(frame - this.framesSent)])),
      state: [],
    }));
    this.results = this.points;
  }

  async reset() {
    try {
      if (this.id) this.nextStep = (await call("POST", `${this.#path}/reset`)).step;
    } catch (error) {
      if (!["unknown_session", "session_expired"].includes(error.code)) throw error;
      this.id = null;
    }
    Object.assign(this, { points: [], results: [], forecast: [], framesSent: 0, cursor: 0 });
    [this.#recent, this.#unanswered] = [[], null];
  }

  async fork(title) {
    const { id, step } = await call("POST", `${this.#path}/fork`);
    const { points, framesSent, text, cursor } = this;
    const fork = Object.assign(new Branch(title, this.model, this.windowLength), { points, framesSent, text, cursor });
    Object.assign(fork, { id, nextStep: step, results: [...this.results] });
    fork.#once = this.#once;
    fork.#recent = this.#recent;
    return fork;
  }

  /** A session that can't be deleted expires by itself. */
  close() {
    if (this.id) call("DELETE", this.#path).catch(() => {});
    this.id = null;
  }

  get #path() {
    return `sessions/${encodeURIComponent(this.id)}`;
  }

  async #open(once) {
    if (this.id && JSON.stringify(once) !== this.#once) {
      if (this.framesSent) throw new Error("Inputs without time can't change within a session. Press Reset first.");
      this.close();
    }
    if (this.id) return;
    const { name: model, version } = this.model;
    const session = await call("POST", "sessions", { model, version, inputs: once, window: this.windowLength ?? false });
    Object.assign(this, { id: session.id, nextStep: session.step });
    this.#once = JSON.stringify(once);
  }

  /** The features that the model doesn't predict are taken to stay as they are. */
  #generate(frame, frames) {
    const { input, known } = this.model.generates;
    const place = this.timed.findIndex(({ name }) => name === input);
    const valueOf = (name) => frame[place][name] ?? frame[place][this.timed[place].features.indexOf(name)];
    const entry = Object.fromEntries(known.map((name) => [name, valueOf(name)]));
    if (Object.values(entry).includes(null)) return undefined;
    return { frames, ...(known.length && { known: [entry] }) };
  }

  #laidOut(frames) {
    const column = (tensor, index) => stack(frames.map((frame) => frame[index]), frameAxis(tensor, this.windowLength));
    return Object.fromEntries(this.timed.map((tensor, index) => [tensor.name, column(tensor, index)]));
  }

  /** A window session keeps frames, not a hidden state, so the same frames go through /predict to show it. */
  async #hiddenState(once) {
    if (!this.windowLength) return (await call("GET", `${this.#path}/state`)).state;
    const values = { ...once, ...this.#laidOut(this.#recent) };
    const inputs = Object.fromEntries(this.model.inputs.map((t) => [t.name, withBatch(t, values[t.name])]));
    const { name: model, version } = this.model;
    // A window may start at a gap, which only the session can fill.
    const reply = await call("POST", "predict", { model, version, inputs, return_state: true }).catch((error) => {
      if (error.code !== "bad_input") throw error;
    });
    return reply?.state;
  }

  /** Counters and flags are state too, but nothing to look at. */
  #units(state) {
    const shown = this.model.state.filter(({ name, dtype }) => state && /^(float|complex)/.test(dtype) && !name.endsWith("_previous"));
    return shown.map(({ name }) => ({ name, values: flat(state[name]).slice(0, MAX_UNITS) }));
  }
}

function lastLabels(labels) {
  return new Map(Object.entries(labels ?? {}).map(([name, value]) => [name, flat(value).at(-1)]));
}
