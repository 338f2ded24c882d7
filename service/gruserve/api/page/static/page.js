// What the controls do.

import { call, useKey } from "./api.js";
import { Branch } from "./branch.js";
import { example, formatHint, read, takesText } from "./data.js";
import { cellsOf, download } from "./results.js";
import { answerRows, byId, element, showAnswers, showError, showModel, showPlots, showReading } from "./view.js";

const MAX_BRANCHES = 8;
const MAX_TEXTS = 200;
const LIKELIEST = 5;
const LOST = ["unknown_session", "session_expired", "step_conflict", "version_mismatch", "unknown_model"];

/** What has been pasted for each model. */
const pasted = new Map();
let branches = [];
let branch = null;
let data = null;
let answers = { texts: [], replies: [] };
let playing = false;
let turn = Promise.resolve();
let drawing = false;

/** Actions run one after the other, so that none sees a session in the middle of a step. */
function act(action) {
  turn = turn.then(action).catch(fail).then(render);
  return turn;
}

function fail(error) {
  playing = false;
  const lost = branch && LOST.includes(error.code);
  showError(lost ? "The server no longer has this session or its model. Press Reset to start again." : error.message);
  if (error.code === "unauthorized") askForKey();
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("key").focus();
}

function stopAnd(action) {
  playing = false;
  render();
  act(() => {
    showError("");
    return action();
  });
}

const on = (id, event, action) => byId(id).addEventListener(event, () => stopAnd(action));

/** Nothing is given up before the server has answered. With no name, it is the model that the server prefers. */
async function chooseModel(name) {
  const models = await call("GET", "models").catch((error) => {
    if (branch) byId("models").value = branch.model.name;
    throw error;
  });
  if (!models.length) throw new Error("The server has no models yet. Add one to its folder, and reload this page.");
  const model = models.find((one) => one.name === name) ?? models.find((one) => one.default) ?? models[0];
  byId("models").replaceChildren(...models.map((one) => new Option(one.version ? one.name : `${one.name} (not served)`, one.name)));
  byId("models").value = model.name;
  byId("chooser").hidden = false;
  const before = branch?.model;
  if (before?.name === model.name && before.version === model.version) return;
  if (before) pasted.set(before.name, byId("data").value);
  branches.forEach((one) => one.close());
  [branches, branch] = [[], null];
  byId("main").hidden = !model.version;
  if (!model.version) throw new Error(model.error);
  showModel(model);
  byId("window").value = model.window ?? "";
  byId("format").textContent = formatHint(model);
  byId("ahead").value = takesText(model) ? 200 : model.outputs[0].features ? 12 : 0;
  startOver(model, pasted.get(model.name) ?? example(model, model.window ?? null));
  if (before && name === before.name) showError(`The server's model has changed. This is "${model.name}", version ${model.version}.`, true);
}

function startOver(model, text) {
  branches.forEach((one) => one.close());
  branch = Object.assign(new Branch("main", model, Number(byId("window").value) || null), { text });
  branches = [branch];
  answers = { texts: [], replies: [] };
  chooseBranch(branch);
}

function chooseBranch(chosen) {
  [branch, data] = [chosen, null];
  if (byId("data").value !== branch.text) byId("data").value = branch.text;
  const tabs = branches.map((one) => {
    const tab = element("button", "", one.title);
    tab.setAttribute("aria-pressed", one === branch);
    tab.addEventListener("click", () => stopAnd(() => chooseBranch(one)));
    return tab;
  });
  byId("branches").replaceChildren(...tabs, element("span", "hint", "The other sessions are drawn dashed. New data goes on from a session's state."));
  byId("branches").hidden = branches.length < 2;
  if (branches.length > 1) tabs[branches.indexOf(branch)].focus();
}

/** New data starts afresh, unless the session has been forked to try other data on its state. */
function takeData() {
  if (byId("data").value === branch.text) return;
  if (branches.length === 1) return startOver(branch.model, byId("data").value);
  Object.assign(branch, { text: byId("data").value, cursor: 0 });
  data = null;
}

const options = () => Object.fromEntries(["time", "dates", "decimal"].map((id) => [id, byId(id).value]));

/** A run starts on the model that the server has now. */
async function currentData() {
  takeData();
  if (!branch.id) await chooseModel(branch.model.name);
  return (data ??= (await read(new Blob([branch.text]), branch.model, options())).inputs());
}

const ahead = () => (branch.model.generates ? Math.max(0, Math.floor(Number(byId("ahead").value))) : 0);

async function step() {
  const inputs = await currentData();
  const frames = branch.frameCount(inputs);
  if (!frames) throw new Error("The data has no frames.");
  if (branch.cursor === frames) branch.cursor = 0;
  await branch.step(inputs, ahead());
  if (branch.cursor === frames) playing = false;
}

async function play() {
  const run = (playing = Symbol());
  while (playing === run) {
    const pause = new Promise((resolve) => setTimeout(resolve, Number(byId("speed").value)));
    await act(() => playing === run && step());
    await pause;
  }
}

/** Each text goes alone, since a model may pad to the longest of a call. */
async function runTexts() {
  await chooseModel(branch.model.name);
  const texts = byId("data").value.split("\n").filter((line) => line.trim());
  if (!texts.length || texts.length > MAX_TEXTS) throw new Error(`Give 1 to ${MAX_TEXTS} texts; "gruserve predict" scores more.`);
  const { name: model, version, generates, inputs } = branch.model;
  const extras = { ...(generates && { top: LIKELIEST }), ...(ahead() && { generate: { frames: ahead() } }) };
  const replies = [];
  for (const text of texts) {
    const row = inputs[0].dtype === "str" && inputs[0].shape.includes("time") ? text.trim().split(/\s+/) : text;
    replies.push(await call("POST", "predict", { model, version, inputs: [row], ...extras }));
  }
  answers = { texts, replies };
}

async function loadFile(file) {
  if (!file) return;
  byId("file").value = "";
  try {
    startOver(branch.model, (await read(file, branch.model, options())).text);
  } catch (error) {
    // It is shown all the same, so that it can be mended.
    if (error.details?.text !== undefined) startOver(branch.model, error.details.text);
    throw error;
  }
}

function render() {
  if (!branch) return;
  const text = takesText(branch.model);
  const live = branch.live && !text;
  byId("main").classList.toggle("whole", !live);
  byId("play").textContent = live ? (playing ? "Pause" : "Play") : text && ahead() ? "Write" : "Run";
  byId("fork").disabled = !branch.id || branches.length === MAX_BRANCHES;
  for (const id of ["chart", "legend", "reading", "memory", "windowed", "options"]) byId(id).hidden = text;
  byId("generating").hidden = !branch.model.generates || !(live || text);
  byId("answers").hidden = !text;
  byId("download").disabled = !(text ? answers.texts : branch.results).length;
  const frames = data?.get(branch.timed[0]?.name)?.length ?? 0;
  byId("status").textContent = live ? `${branch.framesSent} frames sent` + (frames ? ` · at ${branch.cursor} of ${frames}` : "") : "";
  if (text) {
    byId("label").hidden = true;
    showAnswers(branch.model, answers.texts, answers.replies);
  } else if (!drawing) {
    drawing = true;
    requestAnimationFrame(() => {
      drawing = false;
      if (branch) showPlots(branch, branches, live ? Math.max(0, frames - branch.cursor) : 0);
    });
  }
}

byId("play").addEventListener("click", () => {
  if (takesText(branch.model)) return stopAnd(runTexts);
  if (!branch.live) return stopAnd(() => currentData().then((inputs) => branch.runWhole(inputs)));
  showError("");
  if (playing) playing = false;
  else play();
  render();
});
on("step", "click", step);
on("reset", "click", async () => {
  await chooseModel(branch.model.name);
  answers = { texts: [], replies: [] };
  await branch.reset();
});
on("fork", "click", async () => {
  branches.push(await branch.fork(`fork ${branches.length}`));
  chooseBranch(branches.at(-1));
});
on("models", "change", () => chooseModel(byId("models").value));
on("window", "change", () => startOver(branch.model, byId("data").value));
on("options", "change", () => startOver(branch.model, byId("data").value));
on("data", "input", takeData);
on("file", "change", () => loadFile(byId("file").files[0]));
on("example", "click", () => startOver(branch.model, example(branch.model, branch.windowLength)));
on("unlock", "submit", async () => {
  useKey(byId("key").value);
  await chooseModel(branch?.model.name);
  byId("unlock").hidden = true;
  byId("play").focus();
});
byId("unlock").addEventListener("submit", (event) => event.preventDefault());
byId("open").addEventListener("click", () => byId("file").click());
byId("plotted").addEventListener("change", render);
byId("ahead").addEventListener("input", render);
byId("download").addEventListener("click", () => {
  const { model, results } = branch;
  const byFrame = () => results.map((point) => [["frame", point.frame], ...cellsOf(model, point)]);
  download(model.name, takesText(model) ? answerRows(model, answers.texts, answers.replies) : byFrame());
});
for (const name of ["pointermove", "pointerdown", "keydown"]) byId("chart").addEventListener(name, (event) => showReading(branch, event));

for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    if (!branch || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", name === "dragover");
    const [file] = event.dataTransfer.files;
    if (name === "drop") stopAnd(() => loadFile(file));
  });
}
addEventListener("resize", render);
addEventListener("pagehide", (event) => event.persisted || branches.forEach((one) => one.close()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);

act(() =>
  chooseModel().catch((error) => {
    if (error.code !== "unauthorized") throw error;
    askForKey();
  }),
);
