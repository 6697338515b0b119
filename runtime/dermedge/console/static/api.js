// The daemon's HTTP API.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The response, if it is no refusal. `body` is a file, or a value to send as JSON. */
export async function request(method, path, { query = {}, body, signal } = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const sent = body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(`/v1/${path}?${given}`, { method, body: sent, signal }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("The device does not answer.", 0);
  });
  if (response.status === 401) location.reload(); // into the lock screen
  if (!response.ok) throw new ApiError((await response.json()).error, response.status);
  return response;
}

export async function call(method, path, options) {
  return (await request(method, path, options)).json();
}

export function get(path, query, signal) {
  return call("GET", path, { query, signal });
}

export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
