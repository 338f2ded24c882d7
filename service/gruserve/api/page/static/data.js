// What the user pastes or drops, and an example. The server reads tables, as `gruserve predict` does.

import { call } from "./api.js";
import { frameAxis, unbatched } from "./tensors.js";

const EXAMPLE_FRAMES = 120;
const EXAMPLE_VALUES = 20000;

export const takesText = (model) => model.inputs.length === 1 && Boolean(model.inputs[0].text);
const takesIds = ({ inputs }) => inputs.length === 1 && inputs[0].ids && unbatched(inputs[0]).length === 1;

export function formatHint(model) {
  if (takesText(model)) return "Paste or drop text, one on each line.";
  if (takesIds(model)) return `Paste or drop token ids from 0 to ${model.inputs[0].ids - 1}, with spaces, commas or lines between. Each is one frame.`;
  if (model.inputs.length > 1) return "Paste or drop JSON: an object by input name, with a list of frames for each that has time.";
  return "Paste or drop CSV with a frame on each line, or a JSON list of frames.";
}

/** The file's `text`. Its `inputs()` are by name, without a batch axis. One that has frames is a list of them. */
export async function read(file, model, options) {
  const names = model.inputs.map((tensor) => tensor.name);
  const start = await file.slice(0, 1e6).text();
  if (!start.trim()) throw new Error("There is no data yet. Paste some, drop a file, or press Example.");
  if (takesIds(model) && file.size < 1e6 && /^[\d\s,]+$/.test(start)) {
    return { text: start, inputs: () => new Map([[names[0], start.match(/\d+/g)?.map(Number) ?? []]]) };
  }
  const { text, inputs } = await call("POST", `page/read?${new URLSearchParams({ model: model.name, ...options })}`, file);
  return { text, inputs: () => (inputs ? new Map(Object.entries(inputs)) : fromJson(text, names)) };
}

function fromJson(text, names) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`The data is not valid JSON: ${error.message}`);
  }
  if (names.length === 1 && Array.isArray(value)) return new Map([[names[0], value]]);
  const missing = names.find((name) => !Object.hasOwn(value ?? {}, name));
  if (missing !== undefined) throw new Error(`The data has no input "${missing}".`);
  return new Map(names.map((name) => [name, value[name]]));
}

export function example(model, windowLength) {
  if (takesText(model)) return model.inputs[0].example ?? "What a wonderful day\nThe rain ruined it all";
  const values = model.inputs.map((tensor) => [tensor.name, madeUp(tensor, windowLength, model.inputs)]);
  const [[, first]] = values;
  const { features } = model.inputs[0];
  if (takesIds(model)) return first.join(" ");
  if (values.length > 1 || !features || !Array.isArray(first) || Array.isArray(first[0][0]) || typeof [first[0]].flat()[0] !== "number") {
    return JSON.stringify(Object.fromEntries(values));
  }
  const header = features.map((name) => (/[,;\t|"]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name));
  return [header, ...first].map((cells) => [cells].flat().join(", ")).join("\n");
}

/** Waves that stay within the range that the model's scaler was fitted on. */
function madeUp(tensor, windowLength, inputs) {
  const size = (one) => unbatched(one).reduce((total, axis) => total * (Number.isInteger(axis) ? axis : 1), 1);
  const frames = Math.max(8, Math.min(EXAMPLE_FRAMES, Math.floor(EXAMPLE_VALUES / Math.max(...inputs.map(size)))));
  const axis = frameAxis(tensor, windowLength);
  const rest = unbatched(tensor).filter((_, index) => index !== axis);
  const shape = [...(axis < 0 ? [] : [Math.max(frames, windowLength ?? 0)]), ...rest.map((n) => (Number.isInteger(n) ? n : 8))];
  const fill = (place) =>
    place.length < shape.length
      ? Array.from({ length: shape[place.length] }, (_, index) => fill([...place, index]))
      : value(tensor, place.length ? place[0] : 0, place.length > 1 || axis < 0 ? (place.at(-1) ?? 0) : 0);
  return fill([]);
}

function value(tensor, frame, feature) {
  if (tensor.dtype === "bool") return true;
  if (tensor.dtype === "str") return tensor.example?.split(" ")[0] ?? "word";
  if (tensor.dtype.includes("int") || tensor.shape.join() === "batch,time" && !tensor.scaler) return frame % 3 ? 1 : 0;
  const wave = 0.6 * Math.sin((frame * Math.PI) / 12 + feature * 2.6) + 0.4 * Math.sin(frame / (13 + 5 * feature) + feature);
  const { center = [0], spread = [1] } = tensor.scaler ?? {};
  const raw = Number((center[feature % center.length] + wave * spread[feature % spread.length]).toPrecision(4));
  return tensor.dtype.startsWith("complex") ? [raw, 0] : raw;
}
