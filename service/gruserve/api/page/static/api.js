// Calls to the server. Paths are relative, so that the page works under any prefix.

const TRIES = 3;
const PATIENCE_MS = 8000;
const PATIENCE_FOR_FILES_MS = 60000;
let key = "";

export class ApiError extends Error {
  constructor(message, code, details) {
    super(message);
    Object.assign(this, { code, details });
  }
}

const refusedKey = () => new ApiError("That key was not accepted. Check it, and enter it again.", "unauthorized");

export function useKey(value) {
  // A header can hold no other characters, such as the curly quotes that come along from a document.
  if (/[^ -~]/.test(value.trim())) throw refusedKey();
  key = value.trim();
}

/** `body` is a Blob, or a value for JSON. A try that fails is repeated. That is safe, since steps are numbered. */
export async function call(method, path, body) {
  const isFile = body instanceof Blob;
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const options = { method, headers, body: isFile ? body : JSON.stringify(body), keepalive: method === "DELETE" };
  for (let tries = 1; ; tries++) {
    let response, text;
    try {
      const signal = AbortSignal.timeout(isFile && body.size > 1e5 ? PATIENCE_FOR_FILES_MS : PATIENCE_MS);
      response = await fetch(path, { ...options, signal });
      text = await response.text();
    } catch (error) {
      if (tries === TRIES || error.name === "TimeoutError") {
        throw new ApiError("The server does not answer. Try again once it is running.", "unreachable");
      }
      await new Promise((resolve) => setTimeout(resolve, 300 * tries));
      continue;
    }
    const reply = parsed(text || "{}");
    if (response.ok && reply) return reply;
    if (reply?.code === "unauthorized" && key) throw refusedKey();
    throw new ApiError(reply?.detail ?? `The server gave status ${response.status}.`, reply?.code, reply);
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
