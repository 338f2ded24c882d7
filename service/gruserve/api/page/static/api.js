// Calls to the server. Paths are relative, so that the page works under any prefix.

const TRIES = 3;
let key = "";

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export function useKey(value) {
  key = value.trim();
}

/** A try that gets no answer is repeated. That is safe, since steps are numbered. */
export async function call(method, path, body) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const options = { method, headers, body: JSON.stringify(body), keepalive: method === "DELETE" };
  let response;
  for (let tries = 1; !response; tries++) {
    try {
      response = await fetch(path, options);
    } catch {
      if (tries === TRIES) throw new ApiError("The server does not answer. Is it still running?", "unreachable");
      await new Promise((resolve) => setTimeout(resolve, 300 * tries));
    }
  }
  const reply = response.status === 204 ? {} : await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw new ApiError(reply?.detail ?? `The server gave status ${response.status}.`, reply?.code);
}
