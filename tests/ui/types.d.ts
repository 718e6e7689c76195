// The global types of the dashboard's JSDoc. `run` generates schema.d.ts from docs/openapi.json.

type Schema = import("./schema.js").components["schemas"];

/** Milliseconds since 1970, on the daemon's clock. */
type Period = { from: number; to: number };
