// The official TypeScript SDK: stateless, JSON replies, and a token cache added. It has no dependency injection.
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, createMcpHandler } from "@modelcontextprotocol/server";
import { createRemoteJWKSet, jwtVerify } from "jose";
import { z } from "zod";

const { issuer } = JSON.parse(process.argv[2]);
const keys = createRemoteJWKSet(new URL(`${issuer}/jwks`));
const tokenCache = new Map();

async function verify(token) {
  if (!(tokenCache.get(token)?.expiresAt > Date.now() / 1000)) {
    const { payload } = await jwtVerify(token, keys, { issuer, audience: "http://127.0.0.1/mcp" });
    tokenCache.set(token, { token, clientId: payload.client_id, scopes: payload.scope.split(" "), expiresAt: payload.exp, extra: payload });
  }
  if (!tokenCache.get(token).scopes.includes("notes")) throw new Error("Missing scope");
  return tokenCache.get(token);
}

const outputSchema = z.object({ owner: z.string(), text: z.string(), length: z.number().int() });
const add = { description: "Save a note for the caller.", inputSchema: z.object({ text: z.string() }), outputSchema };
const search = {
  description: "Search the notes for a phrase.",
  inputSchema: z.object({ query: z.string(), limit: z.number().int().default(10) }),
  outputSchema,
};
const buildResult = (note) => ({ content: [{ type: "text", text: JSON.stringify(note) }], structuredContent: note });
const database = () => new Promise((resolve) => setImmediate(resolve, { prefix: "account-" }));

// Its stateless design creates a server for each request.
function buildServer({ authInfo }) {
  const server = new McpServer({ name: "bench", version: "1" });
  server.registerTool("add_note", add, async ({ text }) =>
    buildResult({ owner: (await database()).prefix + authInfo.extra.sub, text, length: text.length }));
  for (let number = 0; number < 49; number++) {
    server.registerTool(`search_${number}`, search, async ({ query, limit }) => buildResult({ owner: "", text: query, length: limit }));
  }
  return server;
}

const handle = toNodeHandler(createMcpHandler(buildServer, { responseMode: "json" }));
createServer(async (request, response) => {
  try {
    request.auth = await verify(request.headers.authorization.slice("Bearer ".length));
  } catch {
    return response.writeHead(401).end();
  }
  await handle(request, response);
}).listen({ fd: Number(process.argv[3]) });
