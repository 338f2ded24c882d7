// Puts things on the page. Names come from checkpoints, so they only ever become text nodes.

import { takesText } from "./data.js";
import { COLOURS, drawChart, drawHeatMap, frameAt, shortly } from "./plots.js";
import { cellsOf } from "./results.js";
import { columnNames, flat } from "./tensors.js";

const MAX_NAMES = 12;
/** The first and the last frame of the plots, and the one whose values are shown. */
let span = [0, 1];
let frameRead = 0;

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** `isNews`: it tells of a change, and nothing has failed. */
export function showError(message, isNews = false) {
  Object.assign(byId("error"), { textContent: message, hidden: !message, className: isNews ? "notice news" : "notice" });
  if (message) byId("error").scrollIntoView({ block: "nearest" });
}

export function showModel(model) {
  const pads = model.inputs.find((tensor) => tensor.pads_to)?.pads_to;
  const streams = model.streams && !pads;
  byId("name").textContent = model.name;
  byId("badges").replaceChildren(
    element("span", streams ? "badge good" : "badge", streams ? "streams" : model.streams ? "whole texts" : "does not stream"),
    element("span", "badge", model.device),
    element("span", "badge", `version ${model.version.slice(0, 12)}`),
  );
  const remarks = [
    model.why_not_streaming && `It can't carry state: ${model.why_not_streaming}.`,
    !model.streams && !takesText(model) && "To run it frame by frame, set Window: each answer is then on that many of the last frames.",
    pads && `Each text is padded to ${pads} tokens as a whole, so text goes to /predict.${model.streams ? " A session takes token ids." : ""}`,
    streams && takesText(model) && "This page sends whole texts. A session takes them piece by piece, through the API.",
    model.error && `Its newest file is not served: ${model.error}`,
    ...(model.warnings ?? []),
  ];
  byId("remarks").replaceChildren(...remarks.filter(Boolean).map((text) => element("p", "", text)));
  for (const side of ["inputs", "outputs"]) byId(side).replaceChildren(...model[side].map(tensorItem));
  byId("layers").replaceChildren(...model.layers.map(layerItem));
  byId("plotted").replaceChildren(...model.outputs.map(({ name }) => new Option(name, name)));
  byId("plotted").hidden = model.outputs.length < 2;
}

function tensorItem(tensor) {
  const names = tensor.features ?? tensor.labels ?? [];
  const some = names.slice(0, MAX_NAMES).join(", ") + (names.length > MAX_NAMES ? ", …" : "");
  const notes = [some, tensor.text ? "text" : tensor.ids && `token ids below ${tensor.ids}`, tensor.scaler && "raw units"].filter(Boolean).join(" · ");
  const shape = element("code", "", `${tensor.dtype} [${tensor.shape.join(", ")}]`);
  return element("li", "", tensor.name, shape, element("p", "hint", notes));
}

function layerItem({ name, kind, recurrent, device }) {
  const cells = [element("b", "", name), element("span", "hint", kind), element("span", "hint", device)];
  return element("li", recurrent ? "recurrent" : "", ...cells);
}

/** `framesLeft` keeps room on the right for the data that is still to come. */
export function showPlots(branch, branches, framesLeft) {
  const tensor = branch.model.outputs[byId("plotted").selectedIndex];
  const answered = (one) => one.points.filter((point) => point.outputs.get(tensor.name));
  const latest = answered(branch).at(-1);
  const values = latest?.outputs.get(tensor.name) ?? [];
  const names = columnNames(tensor, values.length);
  // Of many columns, such as the words of a language model, those that lead now are drawn.
  const leading = [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, COLOURS.length);
  const columns = leading.sort((a, b) => a - b);
  const first = branch.points[0]?.frame ?? 0;
  const last = Math.max(...branches.map((one) => one.framesSent), branch.framesSent + Math.max(branch.forecast.length, Math.min(framesLeft, 120)), 2) - 1;
  const lines = [...branches.filter((one) => one !== branch), branch].flatMap((one) =>
    columns.map((column, index) => ({
      colour: COLOURS[index],
      faint: one !== branch,
      points: answered(one)
        .filter(({ frame }) => frame >= first)
        .map(({ frame, outputs }) => [frame, Number(outputs.get(tensor.name)[column])]),
    })),
  );
  // The first frame ahead is the last output, fed back, so the forecast takes up the line where it ends.
  const { output, predicted = [] } = branch.model.generates ?? {};
  for (const [index, column] of tensor.name === output && latest ? columns.entries() : []) {
    const points = predicted.length ? branch.forecast.map((frame, ahead) => [latest.frame + ahead, flat(frame)[predicted[column]]]) : [];
    lines.push({ colour: COLOURS[index], faint: true, points });
  }
  span = [first, last];
  if (!latest) byId("reading").textContent = "";
  const waiting = branch.framesSent ? "The model needs more frames before it answers." : "Outputs appear here as frames go in.";
  drawChart(byId("chart"), lines, [first, last], waiting);
  byId("legend").replaceChildren(...columns.map((column, index) => legendItem(names[column], values[column], index)));
  if (branch.forecast.length) {
    const held = branch.model.generates.known.length ? `, if ${branch.model.generates.known.join(" and ")} stay` : "";
    const note = predicted.length ? `dashed: ${branch.forecast.length} frames ahead${held}` : `next: ${branch.forecast.join(" ")}`;
    byId("legend").append(element("li", "hint", note));
  }
  if (values.length > columns.length) byId("legend").append(element("li", "hint", `the highest of ${values.length}`));
  const label = latest?.labels.get(tensor.name);
  Object.assign(byId("label"), { textContent: label ?? "", hidden: label === undefined });

  const states = branch.points.filter(({ state }) => state.length);
  const units = states[0]?.state.reduce((total, layer) => total + layer.values.length, 0);
  byId("heat-note").textContent = units ? `${units} units${branch.windowLength ? ", at the end of each window" : ""}` : "";
  const note = branch.model.streams ? "One row for each unit, one column for each frame." : "This model carries no state.";
  drawHeatMap(byId("heat"), states, [first, last], note);
}

function legendItem(name, value, index) {
  const swatch = element("i", "");
  swatch.style.background = COLOURS[index];
  return element("li", "", swatch, name, element("b", "", shortly(Number(value))));
}

/** All the digits of the frame under the pointer, or of the one that the arrow keys lead to. */
export function showReading(branch, event) {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!branch.points.length || (event.key && !move)) return;
  const wanted = move ? frameRead + move : frameAt(byId("chart"), span, event.offsetX);
  const point = branch.points.find(({ frame }) => frame >= wanted) ?? branch.points.at(-1);
  const cells = cellsOf(branch.model, point).slice(0, MAX_NAMES).map(([name, value]) => `${name} ${value}`);
  frameRead = point.frame;
  byId("reading").textContent = `Frame ${point.frame}: ${cells.join(", ")}`;
}

/** `replies` are those of /predict, one for each text. A row is a list of [title, value]. */
export function answerRows(model, texts, replies) {
  const tensor = model.outputs[byId("plotted").selectedIndex];
  return replies.map((reply, index) => {
    const top = reply.top?.[tensor.name];
    const likeliest = top && flat(top.labels ?? top.indices).slice(-lastAxis(top.indices));
    return [
      ["Text", texts[index]],
      ...(reply.text ? [["Goes on", reply.text[0]]] : []),
      ...(tensor.labels && !top ? [["Label", flat(reply.labels[tensor.name]).join(" ")]] : []),
      top ? ["Likeliest next", likeliest.map((each) => JSON.stringify(each)).join(" ")] : [tensor.name, flat(reply.outputs[tensor.name]).join(", ")],
    ];
  });
}

const lastAxis = (value) => (Array.isArray(value[0]) ? lastAxis(value[0]) : value.length);

export function showAnswers(model, texts, replies) {
  const rows = answerRows(model, texts, replies);
  const brief = ([title, value]) => {
    const values = value.split(", ");
    if (title !== byId("plotted").value) return value;
    return values.slice(0, MAX_NAMES).map((each) => shortly(Number(each))).join(", ") + (values.length > MAX_NAMES ? ", …" : "");
  };
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  byId("answers").replaceChildren(row("th", (rows[0] ?? []).map(([title]) => title)), ...rows.map((cells) => row("td", cells.map(brief))));
}
