// What the controls do.

import { call, useKey } from "./api.js";
import { Branch } from "./branch.js";
import { example, formatHint, parse, readFile, takesText } from "./data.js";
import { byId, element, showAnswers, showError, showModel, showPlots } from "./view.js";

const MAX_BRANCHES = 8;
const MAX_TEXTS = 200;
const MAX_FILE_BYTES = 20 * 2 ** 20;

let models = [];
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
  const lost = ["unknown_session", "session_expired", "step_conflict"].includes(error.code);
  showError(lost ? "The server no longer has this session's state. Press Reset to start again." : error.message);
  if (error.code === "unauthorized") byId("unlock").hidden = false;
}

function on(id, event, action) {
  byId(id).addEventListener(event, () => {
    playing = false;
    act(() => {
      showError("");
      return action();
    });
  });
}

async function connect() {
  models = await call("GET", "models");
  byId("unlock").hidden = true;
  if (!models.length) throw new Error("The server has no models yet. Add one to its folder, and reload this page.");
  const titled = ({ name, version }) => new Option(version ? name : `${name} (not served)`, name);
  byId("models").replaceChildren(...models.map(titled));
  byId("chooser").hidden = false;
  await chooseModel();
}

async function chooseModel() {
  const index = byId("models").selectedIndex;
  branches.forEach((one) => one.close());
  [branches, branch] = [[], null];
  const listed = await call("GET", "models");
  const model = listed.find(({ name }) => name === models[index].name);
  byId("main").hidden = !model?.version;
  if (!model?.version) throw new Error(model?.error ?? "This model is no longer served. Reload the page.");
  showModel(model);
  byId("window").value = model.window ?? "";
  byId("format").textContent = formatHint(model);
  startOver(model, example(model, model.window ?? null));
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
  byId("data").value = branch.text;
  const tabs = branches.map((one) => {
    const tab = element("button", "", one.title);
    tab.setAttribute("aria-pressed", one === branch);
    tab.addEventListener("click", () => {
      playing = false;
      act(() => chooseBranch(one));
    });
    return tab;
  });
  byId("branches").replaceChildren(...tabs, element("span", "hint", "The other sessions are drawn dashed."));
  byId("branches").hidden = branches.length < 2;
}

/** New data goes on from the session's present state. */
function takeData() {
  if (byId("data").value === branch.text) return;
  Object.assign(branch, { text: byId("data").value, cursor: 0 });
  data = null;
}

function currentData() {
  takeData();
  return (data ??= parse(branch.text, branch.model, branch.windowLength));
}

async function step() {
  const frames = branch.frameCount(currentData());
  if (!frames) throw new Error("The data has no frames.");
  if (branch.cursor === frames) branch.cursor = 0;
  await branch.step(data);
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
async function classify() {
  const texts = byId("data").value.split("\n").filter((line) => line.trim());
  if (!texts.length || texts.length > MAX_TEXTS) throw new Error(`Give 1 to ${MAX_TEXTS} texts; "gruserve predict" scores more.`);
  const predict = (text) => call("POST", "predict", { model: branch.model.name, inputs: [text] });
  answers = { texts, replies: await Promise.all(texts.map(predict)) };
}

async function loadFile(file) {
  if (!file) return;
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is too large for this page; use "gruserve predict".`);
  byId("data").value = await readFile(file);
  byId("file").value = "";
  takeData();
}

function render() {
  if (!branch) return;
  const text = takesText(branch.model);
  const live = branch.live && !text;
  byId("main").classList.toggle("whole", !live);
  byId("play").textContent = live ? (playing ? "Pause" : "Play") : "Run";
  byId("fork").disabled = !branch.id || branches.length === MAX_BRANCHES;
  for (const id of ["chart", "legend", "memory", "windowed"]) byId(id).hidden = text;
  byId("answers").hidden = !text;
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
  showError("");
  if (takesText(branch.model)) act(classify);
  else if (!branch.live) act(() => branch.runWhole(currentData()));
  else if (playing) playing = false;
  else play();
  render();
});
on("step", "click", step);
on("reset", "click", () => {
  answers = { texts: [], replies: [] };
  return branch.reset();
});
on("fork", "click", async () => {
  takeData();
  branches.push(await branch.fork(`fork ${branches.length}`));
  chooseBranch(branches.at(-1));
});
on("models", "change", chooseModel);
on("window", "change", () => startOver(branch.model, byId("data").value));
on("data", "input", takeData);
on("file", "change", () => loadFile(byId("file").files[0]));
on("example", "click", () => {
  byId("data").value = example(branch.model, branch.windowLength);
  takeData();
});
on("unlock", "submit", () => {
  useKey(byId("key").value);
  return connect();
});
byId("unlock").addEventListener("submit", (event) => event.preventDefault());
byId("open").addEventListener("click", () => byId("file").click());
byId("plotted").addEventListener("change", render);

for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    if (!branch || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", name === "dragover");
    const [file] = event.dataTransfer.files;
    if (name === "drop") {
      playing = false;
      showError("");
      act(() => loadFile(file));
    }
  });
}
addEventListener("resize", render);
addEventListener("pagehide", (event) => event.persisted || branches.forEach((one) => one.close()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);

act(async () => {
  try {
    await connect();
  } catch (error) {
    if (error.code !== "unauthorized") throw error;
    byId("unlock").hidden = false;
    byId("key").focus();
  }
});
