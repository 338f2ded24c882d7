// The line chart and the heat map. They share their margins and their span of frames, so that time lines up.

export const COLOURS = ["#2f74e0", "#e0731f", "#1c9c6b", "#cf4a8f", "#8b64d9", "#b89310", "#1aa1b8", "#d6453d"];
const MARGIN = { left: 56, right: 12, top: 8, bottom: 22 };

export const shortly = (value) => String(Number(value.toPrecision(4)));

/** lines: each {colour, faint, points: [frame, value][]}. span: the first and the last frame. */
export function drawChart(canvas, lines, span, emptyNote) {
  const area = prepare(canvas, span);
  const values = lines.flatMap((line) => line.points.map(([, value]) => value));
  if (!values.length) return writeNote(area, emptyNote);
  const { pen, x, style } = area;
  const least = values.reduce((a, b) => Math.min(a, b));
  const most = values.reduce((a, b) => Math.max(a, b));
  const room = Math.max((most - least) * 0.08, Math.abs(most) * 1e-3) || 1;
  const y = (value) => area.bottom - ((value - least + room) / (most - least + 2 * room)) * (area.bottom - area.top);
  pen.textAlign = "right";
  pen.strokeStyle = style("--line");
  for (const tick of ticks(least - room, most + room, 5)) {
    pen.fillText(Number(tick.toPrecision(6)), area.left - 8, y(tick));
    stroke(pen, [[area.left, y(tick)], [area.right, y(tick)]]);
  }
  drawFrameAxis(area, span);
  pen.lineJoin = "round";
  for (const { colour, faint, points } of lines.filter((line) => line.points.length)) {
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: faint ? 1.25 : 2, globalAlpha: faint ? 0.6 : 1 });
    pen.setLineDash(faint ? [4, 4] : []);
    const path = points.map(([frame, value]) => [x(frame), y(value)]);
    stroke(pen, path);
    pen.beginPath();
    pen.arc(...path.at(-1), 3.5, 0, 2 * Math.PI);
    pen.fill();
  }
}

/** columns: each {frame, state: {name, values}[]}. */
export function drawHeatMap(canvas, columns, span, emptyNote) {
  const area = prepare(canvas, span);
  if (!columns.length) return writeNote(area, emptyNote);
  const { pen, x, style } = area;
  const layers = columns[0].state;
  const units = layers.reduce((total, { values }) => total + values.length, 0);
  const [cold, zero, hot] = ["--cold", "--zero", "--hot"].map((name) => channels(style(name)));
  const [first, last] = [columns[0].frame, columns.at(-1).frame];
  const image = new ImageData(last - first + 1, units);
  for (const { frame, state } of columns) {
    state.flatMap(({ values }) => values).forEach((value, unit) => {
      const [end, weight] = [value < 0 ? cold : hot, Math.min(1, Math.abs(value))];
      const colour = zero.map((start, index) => start + (end[index] - start) * weight);
      image.data.set([...colour, 255], 4 * (unit * image.width + frame - first));
    });
  }
  const cells = new OffscreenCanvas(image.width, image.height);
  cells.getContext("2d").putImageData(image, 0, 0);
  const height = area.bottom - area.top;
  pen.imageSmoothingEnabled = units > height;
  pen.drawImage(cells, x(first - 0.5), area.top, x(last + 0.5) - x(first - 0.5), height);
  drawFrameAxis(area, span);
  Object.assign(pen, { textAlign: "right", strokeStyle: style("--card"), lineWidth: 3 });
  let top = area.top;
  for (const { name, values } of layers) {
    const band = (values.length / units) * height;
    if (top > area.top) stroke(pen, [[area.left, top], [area.right, top]]);
    if (band > 12) pen.fillText(name.length > 9 ? `${name.slice(0, 8)}…` : name, area.left - 8, top + band / 2, area.left - 8);
    top += band;
  }
}

export function frameAt(canvas, [first, last], x) {
  return first + Math.floor(((x - MARGIN.left) / (canvas.clientWidth - MARGIN.left - MARGIN.right)) * (last - first + 1));
}

function prepare(canvas, [first, last]) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = (name) => getComputedStyle(canvas).getPropertyValue(name).trim();
  Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: style("--soft"), textBaseline: "middle" });
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const x = (frame) => left + ((frame - first + 0.5) / (last - first + 1)) * (right - left);
  return { pen, style, x, left, right, top: MARGIN.top, bottom: height - MARGIN.bottom };
}

function writeNote({ pen, left, right, top, bottom }, note) {
  Object.assign(pen, { textAlign: "center", font: "13px system-ui, sans-serif" });
  pen.fillText(note, (left + right) / 2, (top + bottom) / 2, right - left);
}

function drawFrameAxis({ pen, x, left, right, bottom }, [first, last]) {
  pen.textAlign = "center";
  for (const tick of ticks(first, Math.max(last, first + 1), Math.max(2, (right - left) / 80)).filter(Number.isInteger)) pen.fillText(tick, x(tick), bottom + 13);
}

function ticks(least, most, about) {
  const rough = (most - least) / about;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= rough * 0.75);
  const start = Math.ceil(least / gap);
  return Array.from({ length: Math.floor(most / gap) - start + 1 }, (_, index) => (start + index) * gap);
}

function stroke(pen, path) {
  pen.beginPath();
  path.forEach((point) => pen.lineTo(...point));
  pen.stroke();
}

const channels = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
