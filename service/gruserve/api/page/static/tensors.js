// Tensors as /models lists them, and values as nested arrays.

export const unbatched = (tensor) => tensor.shape.filter((axis) => axis !== "batch");

export const flat = (value) => [value].flat(Infinity);

/** Where frames run, without the batch axis; -1 if they don't. A model of fixed length shows it by its window. */
export function frameAxis(tensor, windowLength) {
  const shape = unbatched(tensor);
  return shape.includes("time") || shape.length < 2 ? shape.indexOf("time") : shape.indexOf(windowLength);
}

/** Joins values along a new axis. */
export function stack(values, axis) {
  if (axis === 0) return values;
  return values[0].map((_, index) => stack(values.map((value) => value[index]), axis - 1));
}

/** The reverse of `stack`. */
export function unstack(value, axis) {
  if (axis === 0) return value;
  const parts = value.map((part) => unstack(part, axis - 1));
  return parts[0].map((_, index) => parts.map((part) => part[index]));
}

export function withBatch(tensor, value) {
  const axis = tensor.shape.indexOf("batch");
  return axis < 0 ? value : stack([value], axis);
}

export function withoutBatch(tensor, value) {
  const axis = tensor.shape.indexOf("batch");
  return axis < 0 ? value : unstack(value, axis)[0];
}

/** An output without its batch axis, as a flat list of numbers for each frame. */
export function framesOf(tensor, value) {
  const axis = unbatched(tensor).indexOf("time");
  return axis < 0 ? [flat(value)] : unstack(value, axis).map(flat);
}

export function columnNames(tensor, count) {
  const names = tensor.features ?? tensor.labels;
  if (names?.length === count) return names;
  return count === 1 ? [tensor.name] : Array.from({ length: count }, (_, index) => `${tensor.name}[${index}]`);
}
