// An official TypeScript client calls every tool, and reports its exceptions and warnings.
const { url, version } = JSON.parse(process.argv[2]);
const { Client, StreamableHTTPClientTransport } =
  version === 1
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : await import("@modelcontextprotocol/client");

const warnings = [];
console.warn = console.error = (...parts) => warnings.push(parts.join(" "));
const client = new Client({ name: "tests", version: "1" }, { versionNegotiation: { mode: "auto" } });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const outcomes = {};
for (const { name } of (await client.listTools()).tools) {
  outcomes[name] = await client.callTool({ name, arguments: {} }).then(
    (result) => (result.isError ? "error" : "ok"),
    (error) => `threw ${error.message}`,
  );
}
console.log(JSON.stringify({ outcomes, warnings }));
await client.close();
