// Puts things on the page. Names come from checkpoints, so they only ever become text nodes.

import { COLOURS, drawChart, drawHeatMap, shortly } from "./plots.js";
import { columnNames, flat } from "./tensors.js";

const MAX_NAMES = 12;

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
}

export function showModel(model) {
  byId("name").textContent = model.name;
  byId("badges").replaceChildren(
    element("span", model.streams ? "badge good" : "badge", model.streams ? "streams" : "does not stream"),
    element("span", "badge", model.device),
    element("span", "badge", `version ${model.version.slice(0, 12)}`),
  );
  const remarks = [
    model.why_not_streaming && `It can't carry state: ${model.why_not_streaming}.`,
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
  const notes = [some, tensor.text && "text", tensor.scaler && "raw units"].filter(Boolean).join(" · ");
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
  const last = Math.max(...branches.map((one) => one.framesSent), branch.framesSent + Math.min(framesLeft, 120), 2) - 1;
  const lines = [...branches.filter((one) => one !== branch), branch].flatMap((one) =>
    columns.map((column, index) => ({
      colour: COLOURS[index],
      faint: one !== branch,
      points: answered(one)
        .filter(({ frame }) => frame >= first)
        .map(({ frame, outputs }) => [frame, Number(outputs.get(tensor.name)[column])]),
    })),
  );
  const waiting = branch.framesSent ? "The model needs more frames before it answers." : "Outputs appear here as frames go in.";
  drawChart(byId("chart"), lines, [first, last], waiting);
  byId("legend").replaceChildren(...columns.map((column, index) => legendItem(names[column], values[column], index)));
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

/** `replies` are those of /predict, one for each text. */
export function showAnswers(model, texts, replies) {
  const tensor = model.outputs[byId("plotted").selectedIndex];
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const rows = replies.map((reply, index) => {
    const values = flat(reply.outputs[tensor.name]).map(Number);
    const shown = values.slice(0, MAX_NAMES).map(shortly).join(", ") + (values.length > MAX_NAMES ? ", …" : "");
    return row("td", [texts[index], ...(tensor.labels ? [flat(reply.labels[tensor.name]).join(" ")] : []), shown]);
  });
  byId("answers").replaceChildren(row("th", ["Text", ...(tensor.labels ? ["Label"] : []), tensor.name]), ...rows);
}
