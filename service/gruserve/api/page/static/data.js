// Reads what the user pastes or drops, and makes up an example.

import { frameAxis, unbatched } from "./tensors.js";

const EXAMPLE_FRAMES = 120;
const EXAMPLE_VALUES = 20000;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

export const takesText = (model) => model.inputs.length === 1 && Boolean(model.inputs[0].text);

export function formatHint(model) {
  if (takesText(model)) return "Paste or drop text, one on each line.";
  if (model.inputs.length > 1) return "Paste or drop JSON: an object by input name, with a list of frames for each that has time.";
  return "Paste or drop CSV with a frame on each line, or a JSON list of frames.";
}

export async function readFile(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

/** Each input's value by name, without a batch axis. Where an input has frames, it is a list of them. */
export function parse(text, model, windowLength) {
  if (!text.trim()) throw new Error("There is no data yet. Paste some, drop a file, or press Example.");
  const names = model.inputs.map((tensor) => tensor.name);
  if (!/^\s*[[{]/.test(text) && names.length === 1) {
    return new Map([[names[0], parseTable(text, model.inputs[0], windowLength)]]);
  }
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

function parseTable(text, tensor, windowLength) {
  const lines = text.split(/\r\n?|\n/).map((line, index) => ({ line, number: index + 1 }));
  const filled = lines.filter(({ line }) => /[^\s,;]/.test(line));
  if (!filled.length) throw new Error("The data has no numbers.");
  const delimiter = ["\t", ";", ","].find((mark) => filled.at(-1).line.trim().includes(mark)) ?? " ";
  let rows = filled.map(({ line, number }) => ({ number, cells: split(line, delimiter) }));

  const shape = unbatched(tensor);
  const frameShape = shape.filter((_, axis) => axis !== Math.max(0, frameAxis(tensor, windowLength)));
  if (frameShape.length > 1) throw new Error(`A frame has the shape [${frameShape}], so give the data as JSON.`);
  const width = frameShape[0] ?? 1;
  const wanted = tensor.features?.map(comparable);
  const headerAt = rows.findIndex(({ cells }) => wanted?.every((name) => cells.map(comparable).includes(name)));
  const hasHeader = headerAt >= 0 || rows[0].cells.every((cell) => Number.isNaN(toNumber(cell)));
  const header = hasHeader ? rows[Math.max(0, headerAt)] : rows[0];
  if (wanted && hasHeader && headerAt < 0) {
    throw new Error(`Line ${header.number}: the header needs the columns ${tensor.features.join(", ")}.`);
  }
  if (headerAt < 0 && header.cells.length !== width) {
    throw new Error(`Line ${header.number} has ${header.cells.length} cells, but a frame has ${width}.`);
  }
  const titles = header.cells.map(comparable);
  const places = headerAt < 0 ? [...titles.keys()] : wanted.map((name) => titles.indexOf(name));
  rows = rows.slice(rows.indexOf(header) + hasHeader);
  if (!rows.length) throw new Error("The data has a header, but no rows.");
  checkDecimalMarks(rows, places);
  const frames = rows.map((row) => readRow(row, places, titles.length));
  return frameShape.length ? frames : frames.flat();
}

function readRow({ number, cells }, places, width) {
  if (cells.length !== width) throw new Error(`Line ${number} has ${cells.length} cells, not ${width}.`);
  return places.map((place) => {
    const value = toNumber(cells[place]);
    if (!Number.isFinite(value)) throw new Error(`Line ${number}: "${cells[place]}" is not a number.`);
    return value;
  });
}

/** With both marks about, one of them may group thousands. */
function checkDecimalMarks(rows, places) {
  const [point, comma] = [".", ","].map((mark) => rows.find(({ cells }) => places.some((i) => cells[i]?.includes(mark))));
  if (point && comma) {
    throw new Error(`Line ${point.number} has a decimal point and line ${comma.number} a comma. Use one throughout.`);
  }
}

function split(line, delimiter) {
  if (delimiter === " ") return line.trim().split(/\s+/).map(unquote);
  const cells = [""];
  let quoted = false;
  for (const character of line) {
    if (character === '"') quoted = !quoted;
    if (character === delimiter && !quoted) cells.push("");
    else cells[cells.length - 1] += character;
  }
  return cells.map(unquote);
}

const unquote = (cell) => cell.trim().replace(/^"(.*)"$/, "$1");
const comparable = (name) => name.normalize("NFKC").toLowerCase().replace(/[\s_-]+/g, "");
const toNumber = (cell) => (NUMBER.test(cell.replace(",", ".")) ? Number(cell.replace(",", ".")) : NaN);

export function example(model, windowLength) {
  if (takesText(model)) return "What a wonderful day\nThe rain ruined it all";
  const values = model.inputs.map((tensor) => [tensor.name, madeUp(tensor, windowLength, model.inputs)]);
  const [[, first]] = values;
  if (values.length > 1 || !Array.isArray(first) || Array.isArray(first[0][0]) || typeof [first[0]].flat()[0] !== "number") {
    return JSON.stringify(Object.fromEntries(values));
  }
  const header = model.inputs[0].features?.map((name) => (/[,;\t ]/.test(name) ? `"${name}"` : name));
  return [...(header ? [header] : []), ...first].map((cells) => [cells].flat().join(", ")).join("\n");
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
  if (tensor.dtype === "str") return "word";
  if (tensor.dtype.includes("int") || tensor.shape.join() === "batch,time" && !tensor.scaler) return frame % 3 ? 1 : 0;
  const wave = 0.6 * Math.sin((frame * Math.PI) / 12 + feature * 2.6) + 0.4 * Math.sin(frame / (13 + 5 * feature) + feature);
  const { center = [0], spread = [1] } = tensor.scaler ?? {};
  const raw = Number((center[feature % center.length] + wave * spread[feature % spread.length]).toPrecision(4));
  return tensor.dtype.startsWith("complex") ? [raw, 0] : raw;
}
